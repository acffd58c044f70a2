# TEMPORARY-SHIM
from priorwise.posterior.sampler import is_large_gaussian as is_large  # noqa
from priorwise.posterior.sampler import normal_noise as normal_noise
