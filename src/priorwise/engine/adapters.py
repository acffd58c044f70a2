"""The defaults for low-rank adapters: a wide posterior on each A, and points for all else.

Noise in A reaches the output only through B, and so only in directions that the task uses. Noise in
B would damage the model in all others. As B starts at 0, the posterior can start as wide as its
prior, and the fit learns to be right despite that noise. A narrow start would be overfitted first.
The split between A and B is that of BLoB (Wang et al., 2024).
"""

import math
from collections.abc import Sequence

from priorwise.models.inspection.adapters import Adapter

PRIOR_GAIN = 4.0  # A's prior, in fan-in sds
# A temperature per target. It does not follow the rows, so more of them narrow the posterior.
FACTOR = 0.025
_A_STEP, _B_STEP = 0.06, 0.0025  # of A's prior sd, and of the adapter's unit
_USUAL_STEPS, _USUAL_ADAPTERS = 160, 8
_LOG_SIGMA_STEP = 0.02


def prior_sd(adapter: Adapter) -> float:
    """That of A's entries."""
    return PRIOR_GAIN / math.sqrt(adapter.inputs)


def steadied(log_sigma_step: float, adapters: Sequence[Adapter]) -> float:
    """That step, or less if the scales start at the prior's. A larger one only scatters them."""
    starts_wide = adapters and all(each.is_idle for each in adapters)
    return min(log_sigma_step, _LOG_SIGMA_STEP) if starts_wide else log_sigma_step


def adapter_steps(adapters: Sequence[Adapter], steps: int) -> tuple[dict[str, float], ...]:
    """Adam's largest steps in a run of this length: for each A, and for each B, by name.

    The noise of many steps adds up, and so does that of many adapters.
    """
    by_length = math.sqrt(_USUAL_STEPS / max(steps, _USUAL_STEPS))
    by_count = math.sqrt(_USUAL_ADAPTERS / max(len(adapters), _USUAL_ADAPTERS))
    return (
        {each.a: _A_STEP * by_length * prior_sd(each) for each in adapters},
        {each.b: _B_STEP * by_length * by_count * each.unit for each in adapters},
    )
