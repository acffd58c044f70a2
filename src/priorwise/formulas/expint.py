# TEMPORARY-SHIM
from priorwise.formulas.tensors import scaled_expint_on as scaled_expint_on
