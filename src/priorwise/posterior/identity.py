# TEMPORARY-SHIM
from priorwise.posterior.files import model_identity as identity  # noqa
from priorwise.posterior.files import model_difference as difference  # noqa
