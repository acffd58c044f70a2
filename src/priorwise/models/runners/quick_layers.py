# TEMPORARY-SHIM
from priorwise.models.fast_cpu import use_fast_layers as use_fast_layers
