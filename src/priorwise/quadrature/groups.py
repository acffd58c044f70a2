# TEMPORARY-SHIM
from priorwise.quadrature.expectations import group_expectation as group_expectation
from priorwise.quadrature.expectations import named_entries as named_entries
