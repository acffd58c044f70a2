"""The normaliser, distribution function and moments of one unnormalised density."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus.analysis.quadrature import landmarks
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.quadrature.lobatto import ORDER, integration_error, interpolation_error, lobatto

_FARTHEST = 1e150  # its square fits float64
_MOST_MODES = 24
_MOST_ROUNDS = 50
_MOST_ACTIVE = 40_000  # panels that are split in one round
_TOLERANCE = 1e-11


class DensityTable:
    """A density's mass above `lowest`, tabulated on panels that resolve it at every scale.

    `log_density` takes float64 tensors and need not be normalised. Where it is NaN there is no
    mass. `marks` are places at which it may be sharp. Nothing here is differentiable.

    >>> laplace = DensityTable(lambda theta: -theta.abs(), [], -math.inf)
    >>> round(math.exp(laplace.log_normaliser), 9), round(laplace.moment(2), 9)
    (2.0, 2.0)
    """

    def __init__(
        self, log_density: Callable[[Tensor], Tensor], marks: list[float], lowest: float
    ) -> None:
        self._log_density, self._lowest = log_density, max(lowest, -_FARTHEST)
        anchors = torch.tensor([0.0, *marks], dtype=torch.float64, device="cpu")
        coarse = self._edges_around(anchors)
        modes = self._modes(lobatto(coarse[:-1], coarse[1:])[0].flatten())
        anchors = torch.cat([anchors, modes])
        self.edges, self.log_normaliser = self._refined(self._edges_around(anchors))
        self._nodes, weights = lobatto(self.edges[:-1], self.edges[1:])
        self._log_masses = self._log(self._nodes) + weights.log() - self.log_normaliser
        masses = self._log_masses.exp().sum(1)
        self._below = torch.cat([masses.new_zeros(1), masses.cumsum(0)]) / masses.sum()

    def _log(self, theta: Tensor) -> Tensor:
        # A node exactly on a pole carries no mass either.
        return self._log_density(theta).nan_to_num(-math.inf, -math.inf, -math.inf)

    def _edges_around(self, anchors: Tensor) -> Tensor:
        """Edges at geometrically growing distances from 0 and from each anchor."""
        steps = 4.0 ** torch.arange(-248, 250, dtype=torch.float64, device="cpu")
        nearby = [a + side * steps[steps < 2 * abs(a)] for a in anchors for side in (1, -1)]
        edges = torch.cat([anchors, steps, -steps, *nearby])
        return edges.clamp(self._lowest, _FARTHEST).unique()

    def _modes(self, grid: Tensor) -> Tensor:
        """The highest peaks. A narrow one far out shows on a coarse grid only in logarithms."""
        grid = grid[torch.arange(len(grid), device="cpu") % ORDER != 0]  # panels share their ends
        heights = self._log(grid)
        peaks = (heights[1:-1] > heights[:-2]) & (heights[1:-1] >= heights[2:])
        low, high = grid[:-2][peaks], grid[2:][peaks]
        best, rows = low, torch.arange(len(low), device="cpu")
        for _ in range(16 if len(low) else 0):
            cell = (high - low) / 16
            theta = low[:, None] + cell[:, None] * torch.arange(17, device="cpu")
            best = theta[rows, self._log(theta).argmax(1)]
            low, high = best - cell, best + cell
        return best[(self._log(best) + best.abs().log()).argsort(descending=True)[:_MOST_MODES]]

    def _refined(self, edges: Tensor) -> tuple[Tensor, float]:
        """Halves panels until each is resolved. Returns their edges and the log of their mass."""
        low, high = edges[:-1], edges[1:]
        settled, found = edges.new_tensor(-math.inf), [edges]
        for round_ in range(_MOST_ROUNDS):
            theta, weights = lobatto(low, high)
            heights = self._log(theta)
            log_masses = heights + weights.log()
            total = torch.logaddexp(settled, log_masses.logsumexp((0, 1)))
            if not total.isfinite():
                raise ObjectiveError("The log-density has no finite value. Check its signs.")
            split = integration_error((log_masses - total).exp()) > _TOLERANCE
            # A peak may hide between nodes for as long as the logarithm is not resolved either.
            doubt = interpolation_error(heights).nan_to_num(0, 0) - 1e-13 * heights.amax(1).abs()
            bound = heights.amax(1) + doubt.clamp(max=20) + (high - low).log() - total
            split |= (doubt > 0.1) & (bound > math.log(_TOLERANCE))
            split &= high - low > 1e-14 * high.abs()
            if not 0 < split.sum() <= _MOST_ACTIVE or round_ == _MOST_ROUNDS - 1:
                break
            settled = torch.logaddexp(settled, log_masses[~split].flatten().logsumexp(0))
            middle = (low + high)[split] / 2
            low, high = torch.cat([low[split], middle]), torch.cat([middle, high[split]])
            found.append(middle)
        return torch.cat(found).unique(), float(total)

    def density(self, theta: Tensor) -> Tensor:
        return (self._log(theta) - self.log_normaliser).exp()

    def _mass(self, low: Tensor, high: Tensor) -> Tensor:
        theta, weights = lobatto(low, high)
        return (self.density(theta) * weights).sum(1)

    def cdf(self, theta: Tensor) -> Tensor:
        theta = theta.clamp(self.edges[0], self.edges[-1])
        panel = (torch.searchsorted(self.edges, theta) - 1).clamp(min=0)
        return (self._below[panel] + self._mass(self.edges[panel], theta)).clamp(0, 1)

    def icdf(self, level: Tensor) -> Tensor:
        """The quantiles, by Newton's method within their panels, falling back on bisection."""
        level = level.clamp(1e-300, float(self._below[-1]))
        panel = (torch.searchsorted(self._below, level) - 1).clamp(0, len(self.edges) - 2)
        start, wanted = self.edges[panel], level - self._below[panel]
        low, high = start.clone(), self.edges[panel + 1]
        theta = low + (high - low) * wanted / self._below.diff()[panel]
        rows = torch.arange(len(level), device="cpu")
        for _ in range(60):
            at = theta[rows]
            excess = self._mass(start[rows], at) - wanted[rows]
            a, b = at.where(excess < 0, low[rows]), at.where(excess > 0, high[rows])
            newton = at - excess / self.density(at)
            low[rows], high[rows] = a, b
            theta[rows] = newton.where((a <= newton) & (newton <= b), (a + b) / 2)
            rows = rows[excess.abs() > 1e-9 * wanted[rows]]
            if not len(rows):
                break
        return theta

    def moment(self, order: int, centre: float = 0.0) -> float:
        """E[(theta - centre)**order], which is infinite or NaN if the tails are too heavy."""
        gap = self._nodes - centre
        terms = (self._log_masses + order * gap.abs().log()).exp()
        sides = []
        for side in (gap > 0, gap < 0):
            total, far = terms[side].sum(), terms[side & (gap.abs() > _FARTHEST**0.8)].sum()
            sides.append(float(total) if far <= 1e-3 * total else math.inf)
        return sides[0] + (-1) ** order * sides[1]

    def entropy(self) -> float:
        heights = self._log(self._nodes) - self.log_normaliser
        return -float((self._log_masses.exp() * heights).nan_to_num(0).sum())


@functools.lru_cache(maxsize=32)
def noise_table(family: calculus.Family) -> DensityTable:
    """The distribution of a family's standard noise."""
    low, high = map(float, family.support)

    def log_density(z: Tensor) -> Tensor:
        inside = evaluate(family.log_density, {calculus.Z.name: z}, z)
        return inside.masked_fill((z < low) | (z > high), -math.inf)

    ends = filter(math.isfinite, (low, high))
    return DensityTable(log_density, [*ends, *landmarks(family.log_density, calculus.Z)], low)


Table = DensityTable  # TEMPORARY-SHIM
