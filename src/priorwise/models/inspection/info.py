"""`ModelInfo`: all that the defaults need to know about a model."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution

from priorwise._util.patterns import select
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.models.inspection.activations import activation_gain
from priorwise.models.inspection.adapters import Adapter, find_adapters
from priorwise.models.inspection.caches import without_caches
from priorwise.models.inspection.fan_in import fan_in_priors
from priorwise.models.inspection.padding import Padding
from priorwise.models.inspection.pretrained import Pretraining, detect_pretrained
from priorwise.models.inspection.signal import restoring_signal
from priorwise.models.inspection.trial import InputSize, Trial, run_trial
from priorwise.models.precision import at_least_float32
from priorwise.models.replica import aliases, replicate, trainable
from priorwise.models.statistical import positive_parameters, priors_of
from priorwise.models.statistical.priors import OwnPrior
from priorwise.objective.block import Site

BATCH_SIZE = 128
FINE_TUNING_BATCH_SIZE = 32
_LARGEST_SHALLOW_MODEL = 2_000  # weights


@dataclass(frozen=True)
class ModelInfo:
    """A model, and what an inspection found out about it.

    Attributes:
        model: the module that was inspected. Nothing may change it.
        weights: its trainable parameters, in 32 bits or more.
        sites: a description of each, with its fan-in prior.
        aliases: every name of each, since tied parameters have several.
        random: those that get a distribution, or None for all. The rest train as points.
        pretrained: the parameters that were trained before, frozen ones included.
        fine_tuning: whether they are so much of the model that a fit only has to adjust it.
        trial: what one pass on a batch showed, or None if there were no data.
        is_warm: whether the weights are an earlier posterior's, and so have seen some of the rows.
        adapters: its low-rank adapters, if their A matrices are all that is random.
        default_priors: those that replace N(0, 1) or LogNormal(0, 1), for bare parameters.
    """

    model: nn.Module
    weights: Mapping[str, Tensor]
    sites: tuple[Site, ...]
    aliases: Mapping[str, Sequence[str]]
    random: set[str] | None
    pretrained: frozenset[str]
    fine_tuning: bool
    trial: Trial | None
    is_warm: bool = False
    adapters: tuple[Adapter, ...] = ()
    default_priors: Mapping[str, Distribution] = field(default_factory=dict)

    @functools.cached_property
    def used_sites(self) -> tuple[Site, ...]:
        """Those that the output depends on. Without a trial, all are taken to be."""
        return tuple(s for s in self.sites if self.trial is None or s.name in self.trial.used)

    @property
    def size(self) -> int:
        """The number of weights in use."""
        return sum(site.size for site in self.used_sites)

    @functools.cached_property
    def depth(self) -> int:
        """The number of weight matrices in use, or 1 if the output is linear in them all."""
        if self.priors or (self.trial and self.trial.is_linear):
            return 1
        return sum(len(site.shape) > 1 for site in self.used_sites)

    @functools.cached_property
    def priors(self) -> Mapping[str, OwnPrior]:
        """Those that a statistical model gives its own parameters."""
        return priors_of(self.model)

    @property
    def is_shallow(self) -> bool:
        """Whether it is small and has no hidden layer, as a statistical model is."""
        return self.depth <= 1 and self.size <= _LARGEST_SHALLOW_MODEL and not self.fine_tuning

    @functools.cached_property
    def last_matrix(self) -> Site | None:
        """The weight matrix that is nearest the output."""
        order = _from_output(self.model, self.aliases, self.trial)
        sites = {site.name: site for site in self.sites}
        return next((sites[name] for name in order if len(sites[name].shape) > 1), None)

    @functools.cached_property
    def restored_weights(self) -> Mapping[str, Tensor]:
        """Starting values in place of those under which a deep network's signal dies out."""
        if self.trial is None or self.depth <= 2 or self.fine_tuning:
            return {}
        fresh = {name: w for name, w in self.weights.items() if name not in self.pretrained}
        return restoring_signal(self.model, self.batch, fresh)

    @property
    def batch(self) -> Batch:
        """The batch of the trial."""
        assert self.trial is not None
        return self.trial.batch

    @property
    def output(self) -> Any:
        """The model's output on `batch`, without its graph."""
        assert self.trial is not None
        return self.trial.output

    @property
    def input_sizes(self) -> Mapping[str, InputSize]:
        """How large each layer's input is, by the name of its weight."""
        return self.trial.input_sizes if self.trial else {}

    @functools.cached_property
    def work_per_row(self) -> int:
        """A rough count of one example's multiplications, frozen layers included."""
        weights = sum(parameter.numel() for parameter in self.model.parameters())
        inputs = sum(tensor.numel() for _, tensor in self.batch.named())
        return max(weights, inputs // self.batch.rows)

    @functools.cached_property
    def padding(self) -> Padding:
        """The embedding rows that must get no noise."""
        return Padding(self.model)

    @functools.cached_property
    def activation_gain(self) -> float:
        """The gain of its activation function. This takes a pass of its own, so it is lazy."""
        return activation_gain(self.model, self.batch)

    def training_copy(self) -> nn.Module:
        """A copy in training mode. Layers that the user put in eval mode alone stay in it."""
        replica = replicate(self.model, {})
        return replica if self.model.training else replica.train()


def inspect_model(
    model: nn.Module,
    data: DataSource | None = None,
    *,
    batch_size: int | None = None,
    pretrained: Any = None,
    random: Any = None,
    whole: bool = False,
    may_choose_random: bool = False,
) -> ModelInfo:
    """Describes a model, and with `data` tries it on one batch. The keywords are those of `fit`.

    With `whole`, data in memory are that batch, in order, as a time series needs. With
    `may_choose_random`, leaving `random` out means the A matrices of any adapters.

    >>> info = inspect_model(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1)))
    >>> info.depth, info.size, info.is_shallow
    (2, 21, False)
    """
    weights = {name: at_least_float32(p.detach()) for name, p in trainable(model).items()}
    found = detect_pretrained(model, pretrained)
    trial = None
    if data is not None:
        usual_size = FINE_TUNING_BATCH_SIZE if found.fine_tuning else BATCH_SIZE
        batch = data.first(batch_size or usual_size)
        if whole and data.in_memory is not None:
            batch = data.in_memory.map(lambda tensor: tensor.to(data.like.device, copy=True))
        model = without_caches(model, batch)
        trial = run_trial(model, batch)
    priors, positive = fan_in_priors(model), positive_parameters(model)
    sites = tuple(
        Site(
            name,
            tuple(weight.shape),
            *priors[name],
            positive=name in positive,
            pretrained=name in found.pretrained and name not in positive,
        )
        for name, weight in weights.items()
    )
    names = aliases(model)
    if isinstance(random, str) and random == "last":
        random = _last_layer(model, names, _from_output(model, names, trial))
    elif random is not None:
        random = select("random", random, names)
    adapters = _new_adapters(model, found) if may_choose_random or random else ()
    noisy = {adapter.a for adapter in adapters}
    random = (noisy or None) if random is None else random
    info = ModelInfo(model, weights, sites, names, random, *found, trial)
    return dataclasses.replace(info, adapters=adapters) if random == noisy else info


def _new_adapters(model: nn.Module, found: Pretraining) -> tuple[Adapter, ...]:
    """Those of a fine-tuning. Any that were trained before are adjusted as other weights are."""
    adapters = find_adapters(model) if found.fine_tuning else ()
    return () if any(found.pretrained & {each.a, each.b} for each in adapters) else adapters


def _from_output(
    model: nn.Module, names: Mapping[str, Sequence[str]], trial: Trial | None
) -> Sequence[str]:
    """The trainable parameters, nearest the output first.

    Without a trial, types and shapes must tell: an `nn.Sequential` runs in its order, and a head is
    a dense layer, unlike any other, whose width no layer takes in. Ties go to the last defined.
    """
    if trial:
        return [name for name in trial.used if name in names]
    end = model
    while isinstance(end, nn.Sequential) and type(end).forward is nn.Sequential.forward:
        holders = [m for m in end.children() if any(p.ndim > 1 for p in m.parameters())]
        if not holders:
            break
        end = holders[-1]
    shapes = [p.shape for p in end.parameters() if p.ndim > 1]
    dense = (p for m in end.modules() if isinstance(m, nn.Linear) for p in m.parameters(False))
    heads = [
        p
        for p in dense
        if p.ndim > 1 and shapes.count(p.shape) == 1 and all(p.shape[0] != s[1] for s in shapes)
    ]
    first_name = {id(model.get_parameter(name)): name for name in names}
    defined = (p for _, p in model.named_parameters(remove_duplicate=False))
    return [first_name[id(p)] for p in reversed([*defined, *heads]) if id(p) in first_name]


def _last_layer(
    model: nn.Module, names: Mapping[str, Sequence[str]], order: Sequence[str]
) -> set[str]:
    """The parameters of the layer that holds the first matrix in `order`."""
    first_name = {alias: name for name in names for alias in names[name]}
    last = next((name for name in order if model.get_parameter(name).ndim > 1), order[0])
    layers = set(map(_layer_of, names[last]))  # a tied matrix is in several
    return {name for alias, name in first_name.items() if _layer_of(alias) in layers}


def _layer_of(name: str) -> str:
    """Weight normalisation and its like keep a layer's matrix in a module within it."""
    return f".{name}".rpartition(".")[0].partition(".parametrizations.")[0]
