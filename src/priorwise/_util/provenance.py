"""The operation that made a tensor, which tells a model that applies a link function itself.

The values cannot tell: an untrained model's logits often all lie between 0 and 1.
"""

from torch import Tensor

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Slice", "Clone", "Permute")
_REMEMBERED = "_priorwise_last_operation"


def last_operation(tensor: Tensor) -> str | None:
    """The last one that autograd recorded, but for reshaping: "Sigmoid", say."""
    node = tensor.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return vars(tensor).get(_REMEMBERED) if node is None else node.name().partition("Backward")[0]


def without_graph(tensor: Tensor) -> Tensor:
    """The tensor detached, though its `last_operation` can still be read."""
    detached = tensor.detach()
    vars(detached)[_REMEMBERED] = last_operation(tensor)
    return detached
