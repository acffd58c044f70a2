# TEMPORARY-SHIM
from priorwise.calculus.formula.blocks import DEFAULT_DIMENSION as DEFAULT_DIMENSION  # noqa
from priorwise.calculus.formula.blocks import MAX_DIMENSION as MAX_DIMENSION  # noqa
from priorwise.calculus.formula.blocks import coordinates as coordinates  # noqa
from priorwise.calculus.formula.blocks import has_covariance as has_covariance  # noqa
from priorwise.calculus.formula.blocks import in_coordinates as in_coordinates  # noqa
from priorwise.calculus.formula.blocks import as_radial as as_radial  # noqa
from priorwise.calculus.formula.blocks import with_norms as with_norms  # noqa
from priorwise.calculus.formula.blocks import with_variances as with_variances  # noqa
from priorwise.calculus.formula.blocks import off_diagonal as off_diagonal  # noqa
from priorwise.calculus.formula.blocks import diagonal as diagonal  # noqa
from priorwise.calculus.formula.blocks import covariance_entry as covariance_entry  # noqa
from priorwise.calculus.formula.blocks import by_indices as by_indices  # noqa
from priorwise.calculus.formula.blocks import components as components  # noqa
