# TEMPORARY-SHIM
from priorwise.calculus.analysis.expectation import has_expectation as has_expectation  # noqa
from priorwise.calculus.analysis.expectation import radial_section as radial_section  # noqa
