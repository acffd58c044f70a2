"""The loss of the averaged prediction, in place of the average of the losses."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.objective.losses.custom import as_loss
from priorwise.objective.losses.loss import Likelihood, Loss, ValueAndGrad


@dataclass(frozen=True, repr=False)
class Predictive(Loss):
    """Trains the mixture over the posterior: a row costs -log E_q[exp(-loss)], not E_q[loss].

    For a likelihood that is the NLL of the prediction itself. Where no single set of weights fits
    the data, the posterior then stays wide, however many rows there are (McLatchie et al., 2025).
    The expectation is over each step's particles, members and draws (Morningstar et al., 2022).
    Called on one output, it gives the value of `loss`.
    """

    loss: Any
    mixes_draws = True

    def __post_init__(self) -> None:
        loss = as_loss(self.loss)
        object.__setattr__(self, "loss", loss)
        if loss.mixes_draws or (loss.likelihood is not None and not loss.is_log_loss):
            raise ObjectiveError(
                f"Predictive needs a negative log-likelihood to mix, and {loss!r} is none. Give "
                "one such as pw.losses.Gaussian(), and any weights as sample_weight."
            )

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        return self.loss(output, target, **learned)

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        return self.loss.start(output, target)

    def check_targets(self, output: Any, target: Tensor) -> None:
        self.loss.check_targets(output, target)

    @property
    def can_be_standardised(self) -> bool:
        return self.loss.can_be_standardised

    @property
    def resists_outliers(self) -> bool:
        return self.loss.resists_outliers

    def rescaled(self, scale: Any) -> "Predictive":
        return Predictive(self.loss.rescaled(scale))

    @property
    def likelihood(self) -> Likelihood | None:  # type: ignore[override]
        return self.loss.likelihood

    @property
    def value_and_grad(self) -> ValueAndGrad | None:
        return self.loss.value_and_grad

    def __repr__(self) -> str:
        return f"Predictive({self.loss!r})"
