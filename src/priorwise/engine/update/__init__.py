"""The optimiser step of `fit`: from the loss's gradients in the sampled weights to the next sample.

Read `state.py` first: it has `GroupState`, the interface that the training step uses. `fused.py`
implements it as one kernel, from the formulas in `gradients.py`. `autograd.py` implements it for
any family and penalty, and is the reference. `correlated.py` replaces its gradients by closed forms
for the correlated Gaussians. All follow the rules in `optimiser.py`.
"""

from collections.abc import Sequence

from priorwise.engine.update.autograd import AutogradState
from priorwise.engine.update.correlated import CorrelatedState, has_closed_gradients
from priorwise.engine.update.fused import FusedState, can_fuse
from priorwise.engine.update.optimiser import Rates
from priorwise.engine.update.state import GroupBuffers, GroupState, Variant
from priorwise.kernels import Layout

__all__ = [
    "AutogradState",
    "CorrelatedState",
    "FusedState",
    "GroupBuffers",
    "GroupState",
    "Layout",
    "Rates",
    "Variant",
    "can_fuse",
    "make_state",
]


def make_state(variants: Sequence[Variant], buffers: GroupBuffers, backend: str) -> GroupState:
    """The fastest state that can train the group.

    `backend` is one of `choose_kernel`'s, or "autograd" to force the reference.
    """
    if backend != "autograd" and can_fuse(variants[0].group):
        return FusedState(variants, buffers, backend)
    if backend == "jit" and all(has_closed_gradients(variant.group) for variant in variants):
        return CorrelatedState(variants, buffers, backend)
    return AutogradState(variants, buffers, backend)
