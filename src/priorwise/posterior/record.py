"""What a fit was asked, and how it went."""

from dataclasses import dataclass
from typing import NamedTuple

from torch.distributions import LogNormal

from priorwise.objective.penalties import KL
from priorwise.objective.priors import FanIn, Pretrained


class Epoch(NamedTuple):
    """The mean training loss, and the validation score if there were validation data."""

    epoch: int
    loss: float
    validation: float | None


@dataclass(frozen=True)
class Record:
    """`ending` is "completed", "stopped" by a callback, "interrupted", "diverged" or "own loop"."""

    penalty: str
    factor: float
    rows: int
    epochs: int
    seed: int
    target_axes: int  # predictions take the shape that the targets had
    inputs: int = 1  # how many the model takes by position
    columns: tuple[str, ...] = ()  # of a data frame
    best_epoch: int = 0
    history: tuple[Epoch, ...] = ()
    ending: str = "completed"
    elbo: float | None = None

    @property
    def had_default_penalty(self) -> bool:
        """A penalty is recorded only as text, so no other can be made again."""
        defaults = {repr(KL(prior)) for prior in (FanIn(), Pretrained({}), LogNormal(0.0, 1.0))}
        return defaults.issuperset(self.penalty.split(" and "))
