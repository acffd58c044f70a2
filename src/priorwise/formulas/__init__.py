"""The one translator from a SymPy formula to arithmetic on tensors or on CPU vector lanes."""

from priorwise.formulas.program import Operations, Program, program
from priorwise.formulas.stable import stabilise
from priorwise.formulas.tensors import TensorOperations, evaluate

__all__ = ["Operations", "Program", "TensorOperations", "evaluate", "program", "stabilise"]
