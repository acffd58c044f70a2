"""Watching a fit, and stopping it."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from priorwise._util.checks import count
from priorwise.errors import ObjectiveError
from priorwise.posterior import BasePosterior


@dataclass(frozen=True)
class State:
    """What a callback is given after a scored epoch. `rank` is 0 in a single process.

    A callback may also have the methods `after_steps(step, loss)`, which rank 0 calls every 32
    steps, and `close()`, which is called at the end.
    """

    epoch: int
    epochs: int
    step: int
    loss: float
    validation: float | None
    best_epoch: int
    scores_since_best: int
    factor: float
    rank: int
    _posterior: Callable[[], BasePosterior] = field(repr=False)

    @functools.cached_property
    def posterior(self) -> BasePosterior:
        """The posterior as it was after this epoch."""
        return self._posterior()


Callback = Callable[[State], Any]


def as_callbacks(given: Any) -> list[Callback]:
    """A checked list, from None, one callback or several."""
    listed = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
    if not all(map(callable, listed)):
        raise ObjectiveError(f"callbacks must be functions of a fit's state, not {given!r}.")
    return listed


def asks_to_stop(answer: Any) -> bool:
    """Whether a callback's answer stops the fit.

    Only a truth value does, so that `lambda state: file.write(...)` does not.
    """
    return answer is True or ("bool" in str(getattr(answer, "dtype", "")) and bool(answer))


class EarlyStopping:
    """Stops once the validation score has not improved in `patience` scored epochs."""

    def __init__(self, patience: int) -> None:
        self._patience = count("patience", patience)

    def __call__(self, state: State) -> bool:
        return state.scores_since_best >= self._patience


class TensorBoard:
    """Writes event files into `folder`, from the first process only.

    They hold the loss, the validation score, the factor and each parameter's median scale.
    """

    def __init__(self, folder: str | os.PathLike) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ImportError(
                "Logging needs priorwise's `tensorboard` extra. Install it."
            ) from None
        self._open = functools.partial(SummaryWriter, os.path.expanduser(folder))
        self._writer: Any = None

    def _write(self, step: int, scalars: dict[str, float | None]) -> None:
        # Purging hides what a killed run logged after its last checkpoint.
        self._writer = self._writer or self._open(purge_step=step)
        for name, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(name, value, step)

    def after_steps(self, step: int, loss: float) -> None:
        self._write(step, {"loss/batch": loss})

    def __call__(self, state: State) -> None:
        if state.rank == 0:
            scalars = {"loss/epoch": state.loss, "loss/validation": state.validation}
            scalars |= {"factor": state.factor, "epoch": state.epoch}
            scales = {f"sd/{n}": float(sd.median()) for n, sd in state.posterior.std.items()}
            self._write(state.step, scalars | scales)
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None


__all__ = ["EarlyStopping", "State", "TensorBoard"]
