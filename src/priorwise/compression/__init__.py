"""Pruning and quantisation: from a posterior to a smaller, ordinary PyTorch model.

Start with `pruning.prune` or `quantization.quantize`. Each changes a `working_copy` of the
posterior in stages, with `retraining` after every stage, and returns the model with a `report`.
Removing whole neurons also needs the model's `structure`, which is read from its torch.fx `graphs`
and checked against any `outside_use` of its layers.
"""

from priorwise.compression.pruning import prune
from priorwise.compression.quantization import quantize
from priorwise.compression.report import Compressed, Report

__all__ = ["Compressed", "Report", "prune", "quantize"]
