"""The surroundings of one call of `fit` or `sweep`: its seed, processes, checkpoint and data."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from priorwise._util.randomness import forked_rng
from priorwise.data.batches import check_columns, column_names
from priorwise.data.sources import Convert, DataSource, Reading, as_source
from priorwise.engine.checkpoints import CheckpointFile
from priorwise.engine.distributed.data import sharded
from priorwise.engine.distributed.processes import Processes
from priorwise.engine.options import Options
from priorwise.engine.units.counts import CountUnits
from priorwise.engine.warm_start import WarmStart, continuing
from priorwise.migrations.checkpoint import WIDENS, last_layer_widening
from priorwise.models.inspection.info import ModelInfo, inspect_model
from priorwise.models.language import decodes_labels
from priorwise.models.precision import at_least_float32, no_autocast
from priorwise.models.replica import trainable, without_ddp
from priorwise.models.statistical import Model
from priorwise.models.units import Units
from priorwise.objective.losses import Loss, as_loss, default_loss
from priorwise.posterior.base import BasePosterior
from priorwise.posterior.contents import Choices, Contents


class Data(NamedTuple):
    """The rows to train on, those to validate on if any, and a data frame's column names."""

    training: DataSource
    validation: DataSource | None = None
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Standardisation:
    """The units in which a fit reads its data, and the way back to the user's.

    Attributes:
        loss: the user's own, if the targets are standardised.
        log_scale: the sum of the logarithms of the scales of one row's targets.
        mean_weight: that of a training row.
        counts: where the last layer's prior moves to, if the targets are counts.
    """

    units: Units = dataclasses.field(default_factory=Units)
    loss: Loss | None = None
    log_scale: float = 0.0
    mean_weight: float = 1.0
    counts: CountUnits | None = None

    def validation_loss(self, mean: float) -> float:
        """A mean loss in the user's units."""
        return self.loss.unscaled(mean, self.log_scale) if self.loss else mean

    def training_loss(self, mean: float) -> float:
        """The same for the training rows, which may have weights."""
        return self.mean_weight * self.validation_loss(mean / self.mean_weight)

    def undone(self, contents: Contents) -> Contents:
        """A trained posterior, as the user gets it."""
        record = contents.record
        if record.elbo is not None:
            nats = record.rows * self.mean_weight * self.log_scale
            record = dataclasses.replace(record, elbo=record.elbo - nats)
        return dataclasses.replace(
            contents,
            loss=self.loss or contents.loss,
            learned=self.units.learned(contents.learned),
            record=record,
            trace=self.units.paths(contents.trace),
            units=self.units,
        )


@dataclass(frozen=True)
class Run:
    """One call of `fit` or `sweep`, with what all its processes have agreed on.

    `given` is the user's model. `model` is the same, or under torchrun a copy with the first
    rank's weights. `warm_start` is the posterior that it goes on from, if any. `choices` are
    what the posterior will remember of the options.
    """

    model: nn.Module
    options: Options
    seed: int
    processes: Processes
    checkpoint: CheckpointFile | None
    shows_progress: bool
    given: nn.Module
    standardisation: Standardisation = dataclasses.field(default_factory=Standardisation)
    warm_start: WarmStart | None = None
    choices: Choices | None = None

    @classmethod
    def begin(cls, model: nn.Module, options: Options, default_mode: str = "ddp") -> Self:
        """Joins the other processes, if there are any, and settles the seed."""
        model = given = without_ddp(model)
        processes = Processes.join(options.distributed, _like(model).device, default_mode)
        checkpoint = None
        if options.checkpoint is not None:
            checkpoint = CheckpointFile(options.checkpoint, options.resume)
        seed, header = options.seed, checkpoint.header() if checkpoint else None
        if header and options.family is None:  # an earlier release's fit goes on as it began
            options = dataclasses.replace(options, family=header.get("family"))
        if seed is None:
            seed = processes.agree_on(
                header["seed"] if header else int(torch.randint(2**31, (), device="cpu"))
            )
        with torch.inference_mode(False):
            model = processes.synchronised(model)
        shows_progress = options.progress and processes.rank == 0
        return cls(model, options, seed, processes, checkpoint, shows_progress, given)

    @classmethod
    def for_fit(cls, start: nn.Module | BasePosterior, options: Options) -> Self:
        """The same for `fit`, which may start from an earlier posterior."""
        warm_start = None
        if isinstance(start, BasePosterior):
            start.check_frozen()
            options = continuing(start.contents, options)
            warm_start = WarmStart(start.contents, Units())
            with torch.inference_mode(False):
                start = warm_start.model()
        choices = Choices(*(getattr(options, name) for name in Choices._fields))
        return dataclasses.replace(
            cls.begin(start, options), warm_start=warm_start, choices=choices
        )

    def with_options(self, **changes: Any) -> Self:
        """The same run with other options."""
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Seeds torch, and ignores the caller's grad mode and autocast. All return afterwards."""
        device = _like(self.model).device
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            no_autocast(device),
            forked_rng(self.seed, device),
        ):
            yield

    @property
    def like(self) -> Tensor:
        """An empty tensor with the dtype and device that training will use."""
        return _like(self.model)

    @property
    def _reading(self) -> Reading:
        return Reading(decodes_labels=decodes_labels(self.model))

    def source(self, data: Any, convert: Convert) -> DataSource:
        """The user's training data, whole."""
        weight = self.options.sample_weight
        return as_source(data, self.like, "the data", self._reading, weight=weight, convert=convert)

    def read(self, data: Any) -> Data:
        """The user's data and validation data as sources of this process's batches."""
        given, columns = self.options.validation, column_names(data)
        convert = self.standardisation.units.for_training
        training = sharded(self.source(data, convert), self.processes)
        if given is None:
            return Data(training, None, columns)
        check_columns(given, columns)
        validation = as_source(
            given, self.like, "the validation data", self._reading, convert=convert
        )
        return Data(training, sharded(validation, self.processes), columns)

    def inspect(self, data: Data) -> ModelInfo:
        """What the model is, from its layers and from a pass on one batch."""
        options = self.options
        info = inspect_model(
            self.model,
            data.training,
            batch_size=options.batch_size,
            pretrained=options.pretrained,
            random=options.random,
            may_choose_random=options.leaves_random_open,
            whole=isinstance(self.model, Model) and options.checkpoint is None,
        )
        info = dataclasses.replace(info, is_warm=self.warm_start is not None)
        if counts := self.standardisation.counts:
            info = dataclasses.replace(info, sites=tuple(map(counts.moved, info.sites)))
        return _widened(info, data, options) if self.widens_last_layer else info

    @property
    def widens_last_layer(self) -> bool:
        """Whether it resumes a job of an earlier release, whose prior grew with large targets."""
        header = self.checkpoint.header() if self.checkpoint else None
        return bool(header and header["fingerprint"].get(WIDENS))


def _widened(info: ModelInfo, data: Data, options: Options) -> ModelInfo:
    targets = (data.training.in_memory or info.batch).target
    loss = default_loss(info.output, targets) if options.loss is None else as_loss(options.loss)
    if not loss.output_in_target_units:
        return info
    matrices = [site.name for site in info.used_sites if len(site.shape) > 1]
    gains = last_layer_widening(targets, matrices, info.fine_tuning)
    sites = (dataclasses.replace(s, spread=s.spread * gains.get(s.name, 1.0)) for s in info.sites)
    return dataclasses.replace(info, sites=tuple(sites))


def _like(model: nn.Module) -> Tensor:
    """An empty tensor with the dtype and device that training will use."""
    return at_least_float32(next(iter(trainable(model).values())).detach().new_empty(0))
