"""`Variational` itself."""

import contextlib
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from priorwise._util.checks import count, number
from priorwise.engine.options import Options
from priorwise.engine.schedules import log_sigma_step
from priorwise.errors import ModelError, ObjectiveError
from priorwise.models.inspection.padding import Padding
from priorwise.models.replica import replicate, trainable
from priorwise.objective.losses import as_loss
from priorwise.posterior.contents import Contents, Record
from priorwise.results import Posterior
from priorwise.training.variational.blueprint import Blueprint, stop_sharing
from priorwise.training.variational.draws import Draws
from priorwise.training.variational.independent import fresh_key
from priorwise.training.variational.plan import plan
from priorwise.training.variational.setup import refuse_unwrappable, set_up
from priorwise.training.variational.stage import Scene
from priorwise.training.variational.usage import Usage, learned_values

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
        family: Any = "gaussian",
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
        trainable(model)
        refuse_unwrappable(model)
        with torch.inference_mode(False):
            planned = plan(model, choices, self.rows)
            self.model, groups = set_up(model, planned)
        self.factor, self._description = planned.factor, planned.description
        self.groups, self.usage = nn.ModuleList(groups), Usage(planned.classifies)
        self._groups = tuple(groups)
        self._blueprint = Blueprint(model, self.model)
        self._draws = Draws(groups, self.model)
        self.model.register_load_state_dict_pre_hook(stop_sharing)
        order = list(trainable(model))
        spread = [s.name for g in groups if g.family.marginal.has_scale for s in g.sites]
        self.random = tuple(sorted(spread, key=order.index))

    @property
    def factor(self) -> float:
        """What `penalty()` is multiplied by. It may be changed at any time."""
        return self._factor

    @factor.setter
    def factor(self, value: float) -> None:
        self._factor = _checked(value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        scene, output = self._begin(), None
        try:
            output = _run(self.model, args, kwargs)
        finally:
            self._end(scene, args, kwargs, output)
        return output

    @torch.compiler.disable
    def _begin(self) -> Scene:
        try:
            return self._draws.begin(self, self._factor)
        except RuntimeError as error:
            if "vmap" not in str(error):  # which torch names for any of these transforms
                raise
            raise ModelError(
                "Weights cannot be drawn under a torch.func transform. Draw them first, as in "
                "`with bnn.one_draw(): torch.func.jacrev(bnn.model)(x)`, or use torch.autograd."
            ) from error

    @torch.compiler.disable
    def _end(self, scene: Scene, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        inputs = (*args, *kwargs.values())
        self._draws.end(scene, inputs, output)
        self.usage.watch(args, output)
        self._blueprint.check_first_pass(inputs, output, drawn=scene.key is not None)

    @torch.compiler.disable
    def penalty(self) -> Tensor:
        """`factor` times the penalty on all the weights, to be divided by the number of examples.

        Where a prior has no closed form it is an unbiased estimate, and exact under `no_grad`.
        Under FSDP, every rank must call it.
        """
        self._reshard()
        return self._draws.penalty(self._factor)

    def _reshard(self) -> None:
        """FSDP keeps some parameters whole between the passes, and may free them at any time."""
        for unit in self._draws.follow(self).units:
            unit.reshard()

    def mean_weights(self) -> contextlib.AbstractContextManager[None]:
        """Within this block, the model runs at its mean weights."""
        return self._draws.holding(self, None)

    def one_draw(self) -> contextlib.AbstractContextManager[None]:
        """Within this block every call shares one draw, as do the other methods of `bnn.model`."""
        return self._draws.holding(self, fresh_key())

    def parameter_groups(self, steps: int = _LONG_RUN) -> list[dict[str, Any]]:
        """For Adam and its kin: the means, and then the scales with no weight decay and with
        learning rates of their own, at which they settle within so many `steps`."""
        rate = log_sigma_step(count("steps", steps))
        by_gain: dict[float, list[Tensor]] = {}
        for group in self._groups:
            for slot in group.slots if "widening" in group.learned else ():
                by_gain.setdefault(group.gain(slot), []).append(slot.tensors()["widening"])
            for move in group.parameters():
                by_gain.setdefault(1.0, []).append(move)
        taken = {id(scale) for scales in by_gain.values() for scale in scales}
        means = [p for p in self.parameters() if p.requires_grad and id(p) not in taken]
        return [{"params": means}] + [
            {"params": scales, "lr": rate / gain, "weight_decay": 0.0}
            for gain, scales in by_gain.items()
        ]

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
        self._draws.follow(self).refuse_new_weights()
        blocks = [group.block() for group in self._groups]
        loss = self.usage.loss() if loss is None else as_loss(loss)
        model = self._blueprint.filled(self.model)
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
            target_axes=self.usage.target_axes(loss),
            inputs=self.usage.inputs,
            ending="own loop",
        )
        values = learned_values(loss, learned, blocks[0].mu)
        return Posterior(Contents(model, blocks, loss, values, record))

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise ModelError("nn.DataParallel would lose the draws. Use DistributedDataParallel.")

    def extra_repr(self) -> str:
        return f"penalty={self._description}, factor={self.factor:g}, random={len(self.random)}"


def _checked(factor: Any) -> float:
    if (factor := number("factor", factor)) < 0:
        raise ObjectiveError(f"factor must be 0 or more, not {factor:g}.")
    return factor


def _run(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A frame that torch.compile can start from, which torch's own layers are not."""
    return model(*args, **kwargs)
