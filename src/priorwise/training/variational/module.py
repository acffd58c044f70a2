"""`Variational`, the module that the user's loop trains, and the state that its pickles hold."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from priorwise._util import compat
from priorwise._util.checks import count, number
from priorwise._util.pickling import reduced
from priorwise.engine.adapters import adapter_steps, steadied
from priorwise.engine.options import Options
from priorwise.engine.schedules import log_sigma_step
from priorwise.errors import FileError, ModelError, ObjectiveError
from priorwise.migrations.variational import upgrade_pickled_variational
from priorwise.models.inspection.adapters import Adapter
from priorwise.models.inspection.padding import Padding
from priorwise.models.language import shifts_labels
from priorwise.models.replica import replicate, trainable
from priorwise.objective.losses import Categorical, as_loss
from priorwise.objective.losses.discrete import as_tokens
from priorwise.posterior.contents import Contents, Record
from priorwise.results import Posterior
from priorwise.training.variational import working_copy
from priorwise.training.variational.groups import Group, group_from_state, new_group, new_key
from priorwise.training.variational.parameters import (
    OFFSET,
    find_parameters,
    is_attached,
    never_narrowed,
)
from priorwise.training.variational.plan import Plan, plan
from priorwise.training.variational.sampler import Sampler
from priorwise.training.variational.signature import OutputSignature, learned_values
from priorwise.training.variational.substitution import Scope
from priorwise.training.variational.working_copy import MetaTemplate

_PICKLE_VERSION = 1
_LONG_RUN = 10_000  # steps


class Variational(nn.Module):
    """A copy of `model` that runs at a new draw of its weights in every call, eval mode included.

    For n examples, minimising `mean loss + bnn.penalty() / n` minimises the objective of `fit`.
    The copy is `bnn.model`. It shares the frozen parameters of the original, which never changes.

    Args:
        penalty, family, pretrained, random, init_sigma: as for `fit`, but for `Particles`.
        factor: what `penalty()` is multiplied by. If `penalty` is left out it is `fit`'s rule of
            thumb, for which a network that is not pretrained needs `rows`. Otherwise it is 1.
        rows: the number of training examples.

    >>> bnn = Variational(nn.Linear(3, 1))
    >>> bnn.random
    ('weight', 'bias')
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        penalty: Any = None,
        family: Any = None,
        factor: float | None = None,
        rows: int | None = None,
        pretrained: Any = None,
        random: Any = None,
        init_sigma: float | Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        choices = Options(
            penalty=penalty,
            family=family,
            factor=None if factor is None else _checked(factor),
            pretrained=pretrained,
            random=random,
            init_sigma=init_sigma,
        )
        self.rows = None if rows is None else count("rows", rows)
        working_copy.refuse_unwrappable(model)
        with torch.inference_mode(False):
            planned = plan(model, choices, self.rows)
            self.model, groups = _set_up(model, planned)
        self.factor, self._description = planned.factor, planned.description
        self._adapters = planned.adapters
        template = MetaTemplate.of(model, self.model)
        self._assemble(groups, OutputSignature(planned.classifies), template)
        order = list(trainable(model))
        scaled = [s.name for g in groups if g.family.marginal.has_scale for s in g.sites]
        self.random = tuple(sorted(scaled, key=order.index))

    def _assemble(
        self, groups: Sequence[Group], signature: OutputSignature, template: MetaTemplate
    ) -> None:
        # The names of these two children are in the keys of saved state dicts.
        self.groups, self.usage = nn.ModuleList(groups), signature
        self._groups, self._template = tuple(groups), template
        self._sampler = Sampler(groups, self.model)

    def __reduce__(self) -> tuple[Any, ...]:
        attributes, children = compat.module_state(self)
        for name in ("_factor", "_description", "_adapters", "_groups", "_template", "_sampler"):
            del attributes[name]
        del children["groups"], children["usage"]
        state = {
            "version": _PICKLE_VERSION,
            "factor": self._factor,
            "description": self._description,
            "adapters": [adapter._asdict() for adapter in self._adapters],
            "children": children,
            "attributes": attributes,  # the public ones, torch's, and any of the user's
            "groups": [group.to_state() for group in self._groups],
            "signature": self.usage.to_state(),
            "template": self._template.to_state(),
        }
        return reduced(self, "priorwise", state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_pickled_variational(state)
        if state["version"] > _PICKLE_VERSION:
            raise FileError(
                "This Variational was pickled by a later priorwise. Upgrade to open it."
            )
        # An optimiser's saved state follows the order of the parameters, and so of the children.
        children = dict.fromkeys(("model", "groups", "usage")) | state["children"]
        compat.restore_module(self, state["attributes"], children)
        self._factor, self._description = state["factor"], state["description"]
        self._adapters = tuple(Adapter(**each) for each in state.get("adapters", ()))
        working_copy.speed_up(self.model)
        groups = [group_from_state(group) for group in state["groups"]]
        signature, template = OutputSignature(*state["signature"]), state["template"]
        self._assemble(groups, signature, MetaTemplate(**template))
        self.groups.train(self.training)
        self.usage.train(self.training)

    @property
    def factor(self) -> float:
        """What `penalty()` is multiplied by. It may be changed at any time."""
        return self._factor

    @factor.setter
    def factor(self, value: float) -> None:
        self._factor = _checked(value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        scope, output = self._begin(), None
        try:
            output = _run(self.model, args, kwargs)
        finally:
            self._end(scope, args, kwargs, output)
        return output

    @torch.compiler.disable
    def _begin(self) -> Scope:
        try:
            return self._sampler.begin(self, self._factor)
        except RuntimeError as error:
            if not compat.is_transform_error(error):
                raise
            raise ModelError(
                "Weights cannot be drawn under a torch.func transform. Draw them first, as in "
                "`with bnn.one_draw(): torch.func.jacrev(bnn.model)(x)`, or use torch.autograd."
            ) from error

    @torch.compiler.disable
    def _end(self, scope: Scope, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        inputs = (*args, *kwargs.values())
        self._sampler.end(scope, inputs, output)
        self.usage.observe(args, output)
        if scope.key is not None:
            self._template.check_first_pass(inputs, output)

    @torch.compiler.disable
    def penalty(self) -> Tensor:
        """`factor` times the penalty on all the weights, to be divided by the number of examples.

        Where a prior has no closed form it is an unbiased estimate, and exact under `no_grad`.
        Under FSDP, every rank must call it.
        """
        self._reshard()
        return self._sampler.penalty(self._factor)

    def _reshard(self) -> None:
        """FSDP keeps some parameters whole between the passes, and may free them at any time."""
        for unit in self._sampler.index(self).units:
            unit.reshard()

    def mean_weights(self) -> contextlib.AbstractContextManager[None]:
        """Within this block, the model runs at its mean weights."""
        return self._sampler.holding(self, None)

    def one_draw(self) -> contextlib.AbstractContextManager[None]:
        """Within this block every call shares one draw, as do the other methods of `bnn.model`."""
        return self._sampler.holding(self, new_key())

    def parameter_groups(self, steps: int = _LONG_RUN) -> list[dict[str, Any]]:
        """For Adam and its kin: the means, and then the scales with no weight decay and with
        learning rates of their own, at which they settle within so many `steps`.

        Last come the matrices of any LoRA adapters, at the rates that `fit` would give them.
        """
        rate = steadied(log_sigma_step(count("steps", steps)), self._adapters)
        by_gain: dict[float, list[Tensor]] = {}
        for group in self._groups:
            for variable in group.variables if OFFSET in group.learned else ():
                by_gain.setdefault(group.gain(variable), []).append(variable.tensors()[OFFSET])
            for move in group.parameters():
                by_gain.setdefault(1.0, []).append(move)
        own: list[dict[str, Any]]
        own = [{"params": scales, "lr": rate / gain} for gain, scales in by_gain.items()]
        variables = {v.site.name: v for group in self._groups for v in group.variables}
        for role, rates in zip("AB", adapter_steps(self._adapters, steps), strict=True):
            by_rate: dict[float, list[Tensor]] = {}
            for name, lr in rates.items():  # rounded, which leaves few groups
                location = variables[name].tensors()["location"]
                by_rate.setdefault(2 ** (round(4 * math.log2(lr)) / 4), []).append(location)
            own += [{"params": each, "lr": lr, "adapter": role} for lr, each in by_rate.items()]
        taken = {id(parameter) for group in own for parameter in group["params"]}
        means = [p for p in self.parameters() if p.requires_grad and id(p) not in taken]
        return [{"params": means}, *(group | {"weight_decay": 0.0} for group in own)]

    @torch.inference_mode(False)
    @torch.no_grad()
    def posterior(self, loss: Any = None, *, learned: Mapping[str, Any] | None = None) -> Posterior:
        """A copy of the present posterior. Under FSDP, every rank must call it and gets it all.

        Args:
            loss: the one of `pw.losses` that your loop computes. A classifier needs none. For
                other models, predictions without it have no intervals or densities.
            learned: the loss's own parameters, such as `{"log_noise": ...}`.
        """
        self._reshard()
        self._sampler.index(self).refuse_new_weights()
        blocks = [group.block() for group in self._groups]
        model = self._template.plain_copy(self.model)
        shift = shifts_labels(model)
        if loss is None:
            loss = self.usage.loss() if shift is None else Categorical()
        loss = as_loss(loss) if shift is None else as_tokens(as_loss(loss), shift)
        model = replicate(
            model, {s.name: model.get_parameter(s.name) for q in blocks for s in q.sites}
        )
        padding = Padding(model)
        for q in blocks:
            padding.restore(q.split(q.sigma), scale=0.0)
        record = Record(
            penalty=self._description,
            factor=self.factor,
            rows=self.rows or 0,
            epochs=0,
            seed=0,
            target_axes=self.usage.target_axes(loss) if shift is None else 2,
            inputs=self.usage.inputs,
            ending="own loop",
        )
        values = learned_values(loss, learned, blocks[0].mu)
        return Posterior(Contents(model, blocks, loss, values, record))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to(torch.bfloat16)` converts the model's own tensors, and none of the posterior's."""
        wide = [p for name, p in self.model.named_parameters() if is_attached(name)]
        wide += self.groups.parameters()
        kept = {*wide, *(p.grad for p in wide if p.grad is not None), *self.groups.buffers()}
        return super()._apply(lambda t: never_narrowed(fn, t) if t in kept else fn(t), recurse)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise ModelError("nn.DataParallel would lose the draws. Use DistributedDataParallel.")

    def extra_repr(self) -> str:
        return f"penalty={self._description}, factor={self.factor:g}, random={len(self.random)}"


@torch.no_grad()
def _set_up(original: nn.Module, planned: Plan) -> tuple[nn.Module, list[Group]]:
    """The working copy and its groups, at the plan's starting values."""
    pairs = list(zip(planned.groups, planned.starts, strict=True))
    locations = {
        site.name: start.location[0].clone()
        for group, starts in pairs
        for site, start in zip(group.sites, starts, strict=True)
    }
    model = working_copy.make_working_copy(original, locations)
    variables = find_parameters(model, [site for group in planned.groups for site in group.sites])
    return model, [
        new_group(group, starts, planned.gains, [variables[site.name] for site in group.sites])
        for group, starts in pairs
    ]


def _checked(factor: Any) -> float:
    if (factor := number("factor", factor)) < 0:
        raise ObjectiveError(f"factor must be 0 or more, not {factor:g}.")
    return factor


def _run(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A frame that torch.compile can start from, which torch's own layers are not."""
    return model(*args, **kwargs)
