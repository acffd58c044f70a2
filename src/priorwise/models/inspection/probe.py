# TEMPORARY-SHIM
from priorwise.models.inspection.trial import refuse_borrowed  # noqa
