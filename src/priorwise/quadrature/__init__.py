"""Deterministic, differentiable integrals on tensors, for whatever has no closed form.

Start with `expectations.py`. There are three adaptive integrators, which share the rule for one
panel and its error test (`lobatto.py`) but refine towards different goals:

- `adaptive.py` gives E[f(theta)] under a family for many weights, to a share of the spread of f.
- `log_space.py` gives integrals of products of densities, which may peak far from all of them or
  diverge, to a share of their value.
- `table.py` normalises one density whose mass may lie anywhere, and tabulates its distribution.

`integrand.py` evaluates a function and finds its kinks and spikes. `chunks.py` bounds the memory.
"""

from priorwise.quadrature.expectations import expectation, group_expectation, named_entries
from priorwise.quadrature.integrand import features, value_at
from priorwise.quadrature.table import DensityTable, noise_table

__all__ = [
    "DensityTable",
    "expectation",
    "features",
    "group_expectation",
    "named_entries",
    "noise_table",
    "value_at",
]
