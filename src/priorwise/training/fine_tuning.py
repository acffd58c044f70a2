"""The defaults for adjusting a pretrained network: few, small steps from a narrow start."""

import math

from torch import Tensor

from priorwise.objective.block import Site
from priorwise.objective.priors.pretrained import typical_size, unit_sizes

BATCH_SIZE = 32
PEAK = 0.04
FACTOR = 0.01
START_SHARE = 0.002
REL, CONV, FRESH, TRAVEL = 0.035, 4, 1e-3, 20


def epochs(batches: int) -> int:
    return max(3, min(20, math.ceil(150 / batches)))


def step(site: Site, start: Tensor, depth: int) -> float:
    if not site.pretrained:
        return FRESH * site.gain * (10 if depth <= 1 else 1)
    if start.ndim < 2:
        return 1e-3 * typical_size(start, site)
    return (
        REL
        * (CONV if start.ndim > 2 else 1)
        * typical_size(start, site)
        / math.sqrt(max(start[0].numel(), 256))
    )


def start_sigma(site: Site, start: Tensor) -> Tensor:
    size = typical_size(start, site)
    return START_SHARE * unit_sizes(start).clamp(size / 100, size)


def log_sigma_step(steps: int) -> float:
    return min(0.3, max(0.01, TRAVEL / max(steps, 1)))
