"""The defaults for adjusting a pretrained network: few, small steps from a narrow start."""

import math

from torch import Tensor

from priorwise.engine.snapshot import LEARNED
from priorwise.objective.block import Site
from priorwise.objective.priors.per_parameter import is_filters, typical_size, unit_sizes

BATCH_SIZE = 32
LEAST_FACTOR = 5e-4
POINTS_GAIN = 15.0  # their prior is wide, since a few random weights set a factor near 1
NOISE_STEP = 0.05  # a learned noise may have to shrink many times over
_OFFSET_STEP = 0.1
_FEWEST_EPOCHS, _MOST_EPOCHS, _WANTED_STEPS = 3, 20, 150
_LARGEST_ADAPTER_RANK = 64
_START_SHARE = 0.002
_NARROWEST_UNIT = 0.01  # of the typical one's noise
_SCALES_TRAVEL = 20.0  # log(sigma)'s largest step, times the number of steps


def epochs(batches: int) -> int:
    return max(_FEWEST_EPOCHS, min(_MOST_EPOCHS, math.ceil(_WANTED_STEPS / batches)))


def step(site: Site, start: Tensor, depth: int, is_last: bool) -> float:
    """Adam's largest step. A pretrained parameter's follows its size, and comes to about 5e-5 in
    BERT's layers and 3e-4 in a ResNet's, as is usual for each."""
    if site.name.startswith(LEARNED):
        return NOISE_STEP
    if not site.pretrained:
        return _fresh_step(site, start, depth, is_last)
    size = typical_size(start, site)
    if start.ndim < 2:
        return 3e-4 * size
    root_fan_in = math.sqrt(start[0].numel())
    if is_filters(start):  # an image filter moves in proportion to its length
        return 3e-4 * size * root_fan_in
    return 0.035 * size / max(root_fan_in, 16)


def _fresh_step(site: Site, start: Tensor, depth: int, is_last: bool) -> float:
    if start.ndim < 2 and site.gain > 1:  # a bias must reach the targets early in a short fit
        return _OFFSET_STEP * site.gain
    if depth <= 1 or start.ndim < 2:
        return 1e-2 * site.gain
    if not start.any():  # an adapter's second matrix has too few inputs for its fan-in to guide
        return 1e-3 * site.gain
    # A head's wide hidden layer, moved as fast as its last, would make it overconfident.
    is_wide = start.ndim == 2 and min(site.shape) > _LARGEST_ADAPTER_RANK and not is_last
    return min(1e-2 * site.gain, (0.003 if is_wide else 0.028) * site.spread)


def start_sigma(site: Site, start: Tensor) -> Tensor:
    """A batch norm amplifies a weak unit and its noise alike, so each unit's follows its size."""
    size, own = typical_size(start, site), unit_sizes(start)
    return _START_SHARE * own.clamp(size * (_NARROWEST_UNIT if own.any() else 1), size)


def log_sigma_step(steps: int) -> float:
    """Large enough for the scales to leave their narrow start, even in a short fit."""
    return min(0.3, max(0.01, _SCALES_TRAVEL / max(steps, 1)))
