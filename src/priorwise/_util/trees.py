"""Trees: tuples, lists, dicts and slices, nested around tensors and other leaves."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers around `function` of each leaf. A subclass of dict or list is a leaf."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([tree_map(function, branch) for branch in tree])
    if kind is dict:
        return {key: tree_map(function, branch) for key, branch in tree.items()}
    if kind is slice:
        return slice(*tree_map(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, tuple) and kind is not torch.Size:  # with named fields
        branches = [tree_map(function, branch) for branch in tree]
        return kind(*branches) if hasattr(kind, "_fields") else kind(branches)
    return function(tree)


def tree_leaves(tree: Any) -> list:
    """The leaves that `tree_map` would visit, in its order."""
    kind = type(tree)
    if kind is dict:
        tree = tree.values()
    elif kind is slice:
        tree = tree.start, tree.stop, tree.step
    elif kind is not list and (kind is torch.Size or not isinstance(tree, tuple)):
        return [tree]
    return [leaf for branch in tree for leaf in tree_leaves(branch)]


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors of a model's inputs or outputs, which may lie in any mapping or sequence."""
    if isinstance(tree, Tensor):
        return [tree]
    branches = tree.values() if isinstance(tree, Mapping) else tree
    if not isinstance(tree, Mapping | tuple | list):
        return []
    return [tensor for branch in branches for tensor in tensors_in(branch)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """The tree with `function` of each tensor, and its other leaves as they are."""
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def to_device(tree: Any, device: torch.device | str) -> Any:
    """The tree with its tensors on `device`."""
    return map_tensors(lambda tensor: tensor.to(device), tree)
