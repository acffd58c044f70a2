"""The update of the variational parameters."""

from collections.abc import Sequence

from priorwise.engine.update.autograd import AutogradState as AutogradState
from priorwise.engine.update.fused import FusedState as FusedState
from priorwise.engine.update.fused import can_fuse as can_fuse
from priorwise.engine.update.group import GroupBuffers as GroupBuffers
from priorwise.engine.update.group import GroupState as GroupState
from priorwise.engine.update.group import Variant as Variant
from priorwise.engine.update.rule import Rates as Rates
from priorwise.kernels.layout import Layout as Layout


def make_state(variants: Sequence[Variant], buffers: GroupBuffers, backend: str) -> GroupState:
    """The fused state if the group's formulas allow it, and otherwise the autograd one."""
    if backend != "autograd" and can_fuse(variants[0][0]):
        return FusedState(variants, buffers, "lanes" if backend == "jit" else backend)
    return AutogradState(variants, buffers, backend)
