"""What `certify` returns: the bound, its terms, and its assumptions in words."""

import textwrap
from dataclasses import dataclass

from priorwise.results import Posterior

_WIDTH = 96


@dataclass(frozen=True, repr=False)
class Certificate:
    """With probability 1 - `delta`, a draw from `posterior` has a mean risk of at most `bound`.

    That is the risk on new rows, with fresh weights for each. It is not that of the averaged
    prediction. Risks are in the units of the `risk` that was certified.

    Attributes:
        risk: what is bounded, in words.
        prior: the fit to `prior_rows` rows, with its sds multiplied by `prior_scale`.
        rows: how many other rows the bound is computed on.
        copied_rows: how many more were charged the largest risk, since they have copies.
        empirical_risk: the posterior's risk on those rows, as estimated from `draws` draws.
        empirical_bound: the same, with the Monte Carlo error added.
        kl: KL(posterior, prior), in nats.
        choices: how many priors were tried. Each has paid its share of `delta`.
        held_out_risk: the risk on those rows of one network, `prior.mean_model()`.
        held_out_bound: a bound on its risk on new rows. It spends a `delta` of its own.
    """

    bound: float
    delta: float
    risk: str
    posterior: Posterior
    prior: Posterior
    prior_rows: int
    prior_scale: float
    rows: int
    copied_rows: int
    empirical_risk: float
    empirical_bound: float
    draws: int
    kl: float
    choices: int
    held_out_risk: float
    held_out_bound: float

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What must be true of the data and the model, and cannot be checked from them."""
        return (
            "The rows are independent, and new rows come from the same distribution.",
            "The model, its starting weights and any preprocessing were fixed without these rows.",
            "This is the only call. To take the best of k, give each delta / k.",
        )

    def summary(self) -> str:
        """The claim, the terms, the held-out bound and the assumptions, as `print` shows them."""
        shown = "{:.2%}".format if self.risk == "error rate" else "{:.4g}".format
        copied = f"; {self.copied_rows:,} more have copies, and count as the worst"
        terms = {
            f"{self.risk} on {self.rows:,} rows that the prior never saw"
            + copied * bool(self.copied_rows): shown(self.empirical_risk),
            f"with the Monte Carlo error of {self.draws:,} draws": shown(self.empirical_bound),
            f"with a KL of {self.kl:.3g} nats, a choice of {self.choices} priors, and the "
            "confidence": shown(self.bound),
        }
        width = max(map(len, terms))
        claim = (
            f"With probability {100 * (1 - self.delta):g}%, the {self.risk} on new data is at most "
            f"{shown(self.bound)}. This is for one fresh draw of the posterior's weights for each "
            "row, and not for the averaged prediction."
        )
        held_out = (
            f"The plain held-out bound is {shown(self.held_out_bound)}, at the same confidence. It "
            f"is for prior.mean_model(), which trained on the other {self.prior_rows:,} rows and "
            f"scores {shown(self.held_out_risk)} on these."
        )
        lines = [
            textwrap.fill(claim, _WIDTH),
            "",
            *(f"  {term:<{width}}  {value:>7}" for term, value in terms.items()),
            "",
            textwrap.fill(held_out, _WIDTH),
            "",
            "Both assume:",
            *(f"- {assumption}" for assumption in self.assumptions),
        ]
        return "\n".join(lines)

    __repr__ = summary
