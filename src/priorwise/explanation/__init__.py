"""`explain` and `solve`: the calculus, for everything that `fit` takes as a penalty.

The calculus takes formulas and gives formulas. This package turns a penalty into formulas
(`setting`), and the answer into torch objects (`results`, with `distributions` and `repair`). A
penalty that has no formula is audited from its values, in `black_box`. Start with `entry.explain`.
"""

from priorwise.explanation.entry import explain, solve
from priorwise.explanation.results import Explanation, Solution

__all__ = ["Explanation", "Solution", "explain", "solve"]
