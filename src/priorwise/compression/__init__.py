"""From a posterior to a smaller plain model: pruning and quantisation, retrained through `fit`."""

from priorwise.compression.pruning import prune
from priorwise.compression.quantization import quantize
from priorwise.compression.report import Compressed, Report

__all__ = ["Compressed", "Report", "prune", "quantize"]
