"""What a sweep returns."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from priorwise.errors import DivergenceError
from priorwise.results import Posterior

if TYPE_CHECKING:
    import pandas

_DRAWS = 32


class Candidate(NamedTuple):
    """One member of a sweep. `prior_scale` is None if the sweep leaves the priors alone."""

    factor: float
    prior_scale: float | None = None


class Sweep:
    """The posteriors of a sweep, compared.

    `posteriors` are in the order of `table`'s rows. `heuristic` is the paper's factor, if any.
    The members are compared with more draws than their epochs were, and all with the same noise.
    """

    def __init__(
        self,
        trained: Sequence[tuple[Candidate, Posterior]],
        validation: Any,
        heuristic: float | None,
    ) -> None:
        self._candidates = [(factor, scale or 1.0) for (factor, scale), _ in trained]
        self.posteriors = [posterior for _, posterior in trained]
        self.heuristic = heuristic
        self._scores = self.scores(validation)
        sound = [index for index, score in enumerate(self._scores) if math.isfinite(score)]
        if not sound:
            raise DivergenceError(
                "Every member of the sweep diverged. Standardise the data or lower `lr`, and try "
                "pw.fit with one factor, whose error names the parameters.",
                self.posteriors[0],
            )
        self._best = min(sound, key=self._scores.__getitem__)

    @property
    def best(self) -> Posterior:
        """The member with the lowest validation score."""
        return self.posteriors[self._best]

    def scores(self, data: Any) -> list[float]:
        """Each member's mean NLL on these rows, or its mean loss if that is not a log loss.

        A member that diverged scores NaN.
        """
        source = self.posteriors[0].source(data)
        return [
            math.nan
            if p.record.ending == "diverged"
            else float(p.row_scores(source, _DRAWS).mean())
            for p in self.posteriors
        ]

    @property
    def table(self) -> "pandas.DataFrame":
        """A row for each member."""
        import pandas

        return pandas.DataFrame(
            {
                "factor": [factor for factor, _ in self._candidates],
                "prior_scale": [scale for _, scale in self._candidates],
                "validation": self._scores,
                "best_epoch": [posterior.record.best_epoch for posterior in self.posteriors],
                "ending": [posterior.record.ending for posterior in self.posteriors],
                "best": [index == self._best for index in range(len(self.posteriors))],
            }
        )

    def plot(self, test: Any = None, ax: Any = None) -> Any:
        """The score against the factor, with the heuristic marked (Wolinski et al., Figure 1).

        It is on the validation rows, or on `test` if that is given. With one factor, a prior
        scale s is drawn at factor / s**2, where Eq. 15 puts it.
        """
        from priorwise.plots import plot_sweep

        scores = self._scores if test is None else self.scores(test)
        scales = {scale for _, scale in self._candidates}
        rescaled = len(scales) == len(self._candidates) > 1
        curves: dict[str, tuple[list[float], list[float]]] = {}
        for (factor, scale), score in sorted(zip(self._candidates, scores, strict=True)):
            label = "tempered" if scales == {1.0} else f"prior scale {scale:g}"
            places, heights = curves.setdefault("prior rescaled" if rescaled else label, ([], []))
            places.append(factor / scale**2 if rescaled else factor)
            heights.append(score)
        measure = "NLL" if self.best.loss.is_log_loss else "loss"
        label = f"{'validation' if test is None else 'test'} {measure}"
        return plot_sweep(curves, self.heuristic, ylabel=label, ax=ax)

    def __repr__(self) -> str:
        return self.table.to_string(index=False, float_format="{:.4g}".format)
