"""`Variational`: a posterior as an ordinary module, for the user's own loop and optimiser.

Read `module.py` first. `plan.py` decides what is minimised, `working_copy.py` copies the model, and
`parameters.py` and `groups.py` hold the posterior. In a forward pass, `sampler.py` gets weights
from the kernels in `buckets.py`, and `substitution.py` makes the model read them. `signature.py`
infers the user's loss, `shards.py` serves FSDP, and `trainer.py` serves Hugging Face's Trainer.
"""

from priorwise.training.variational.module import Variational
from priorwise.training.variational.working_copy import copy_on_load

__all__ = ["Variational", "copy_on_load"]

# A pickled model names this hook, so it goes by the package's name wherever it is defined.
copy_on_load.__module__ = __name__
