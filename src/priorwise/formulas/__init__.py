"""The one translator from a SymPy formula to arithmetic on tensors or on SIMD vectors.

Start with `program.py`, which turns a formula into a list of steps that any back end can run.
`tensors.py` is the torch back end, and `stable.py` rewrites a formula so that it cannot overflow.
`matrices.py` adds the products and sums that a dense network needs.
"""

from priorwise.formulas.program import Operations, Program, program
from priorwise.formulas.stable import stabilise
from priorwise.formulas.tensors import TensorOperations, evaluate

__all__ = [
    "Operations",
    "Program",
    "TensorOperations",
    "evaluate",
    "program",
    "stabilise",
]
