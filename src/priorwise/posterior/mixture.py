# TEMPORARY-SHIM
from priorwise.posterior.sampler import draw_weights as draw_weights
