"""The one translator from a SymPy formula to arithmetic on tensors or on CPU vector lanes."""

from priorwise.objective.formulas.program import Operations, Program, program
from priorwise.objective.formulas.stable import stabilise
from priorwise.objective.formulas.tensors import TensorOperations, evaluate

__all__ = ["Operations", "Program", "TensorOperations", "evaluate", "program", "stabilise"]
