"""Catches a model that applies a likelihood's link function itself."""

from torch import Tensor

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Slice", "Clone", "Permute")


def ends_with(output: Tensor, *operations: str) -> bool:
    """Whether autograd's record of `output` ends in one of these, such as "Sigmoid".

    The values cannot tell: an untrained model's logits often all lie between 0 and 1.
    """
    node = output.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node is not None and node.name().partition("Backward")[0] in operations
