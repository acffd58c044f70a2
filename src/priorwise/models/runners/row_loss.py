# TEMPORARY-SHIM
from priorwise.models.runners import OutputFn as OutputFn
from priorwise.models.runners import RowLoss as RowLoss
