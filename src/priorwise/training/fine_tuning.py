"""The defaults for adjusting a pretrained network: few, small steps from a narrow start."""

import math

from torch import Tensor

from priorwise.objective.block import Site
from priorwise.objective.priors.pretrained import typical_size, unit_sizes
from priorwise.training.snapshot import LEARNED

BATCH_SIZE = 32
LEAST_FACTOR = 1e-4
POINTS_SHARE = 10.0  # their prior is wide, since a few random weights set a factor near 1
_FEWEST_EPOCHS, _MOST_EPOCHS, _WANTED_STEPS = 3, 20, 150
_START_SHARE = 0.002
_NARROWEST_UNIT = 0.01  # of the typical one's noise
_SCALES_TRAVEL = 20.0  # log(sigma)'s largest step, times the number of steps


def epochs(batches: int) -> int:
    return max(_FEWEST_EPOCHS, min(_MOST_EPOCHS, math.ceil(_WANTED_STEPS / batches)))


def step(site: Site, start: Tensor, depth: int) -> float:
    """Adam's largest step. A pretrained parameter's follows its size, and comes to about 5e-5 in
    BERT's layers and 3e-4 in a ResNet's, as is usual for each."""
    if site.name.startswith(LEARNED):  # a learned noise may have to shrink many times over
        return 0.05
    if not site.pretrained:
        if depth <= 1 or start.ndim < 2:
            return 1e-2 * site.gain
        # An adapter's second matrix starts at 0, and has too few inputs for its fan-in to guide.
        return min(1e-2 * site.gain, 0.028 * site.spread) if start.any() else 1e-3 * site.gain
    size = typical_size(start, site)
    if start.ndim < 2:
        return 1e-3 * size
    root_fan_in = math.sqrt(start[0].numel())
    if start.ndim > 3:  # an image filter moves in proportion to its length
        return 3e-4 * size * root_fan_in
    return 0.035 * size / max(root_fan_in, 16)


def start_sigma(site: Site, start: Tensor) -> Tensor:
    """A batch norm amplifies a weak unit and its noise alike, so each unit's follows its size."""
    size, own = typical_size(start, site), unit_sizes(start)
    return _START_SHARE * own.clamp(size * (_NARROWEST_UNIT if own.any() else 1), size)


def log_sigma_step(steps: int) -> float:
    """Large enough for the scales to leave their narrow start, even in a short fit."""
    return min(0.3, max(0.01, _SCALES_TRAVEL / max(steps, 1)))
