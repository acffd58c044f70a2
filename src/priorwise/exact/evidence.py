"""The normalising constant of exp(-energy), from draws of it."""

import math

from torch import Tensor
from torch.nn import functional

from priorwise.exact.sampling import Draws
from priorwise.exact.whitening import Whitening

_MOST_DRAWS, _ITERATIONS = 2_048, 50


def log_normaliser(draws: Draws) -> float:
    """Bridge sampling (Meng and Wong, 1996) between the draws and a Gaussian near them."""
    size = draws.points.shape[-1]
    points, values = (each[::2].flatten(0, 1) for each in (draws.points, draws.values))
    stride = math.ceil(len(points) / _MOST_DRAWS)
    points, values = points[::stride], values[::stride]
    others = draws.points[1::2].flatten(0, 1)  # fitted to the same draws, it would be biased
    gaussian = draws.whitening.at(others.mean(0))
    if len(others) >= 10 * size**2:
        gaussian = Whitening.of_root(
            gaussian.centre, (others - gaussian.centre) / len(others) ** 0.5
        )

    def log_ratios(z: Tensor, energies: Tensor) -> Tensor:
        return z.square().sum(1) / 2 + gaussian.log_volume - energies

    noise = gaussian.noise(len(points))
    own = log_ratios(gaussian.white(points), values)
    proposed = log_ratios(noise, draws.target.energy(gaussian.points(noise))[0])
    estimate = own.median()
    for _ in range(_ITERATIONS):
        above = functional.logsigmoid(proposed - estimate).logsumexp(0)
        change = above - functional.logsigmoid(estimate - own).logsumexp(0)
        estimate = estimate + change
        if not change.abs() > 1e-4:
            break
    return float(estimate)
