# TEMPORARY-SHIM
from priorwise.posterior.contents import Epoch as Epoch
from priorwise.posterior.contents import Record as Record
