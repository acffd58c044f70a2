"""Finds what a model has cached from the weights that it came with, which a fit makes stale."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from priorwise._util import compat
from priorwise._util.randomness import HOST_GENERATORS, GeneratorSet
from priorwise._util.runtime import uncompiled
from priorwise.data.batches import Batch
from priorwise.models.reach import attributes_of, is_a
from priorwise.models.replica import call, replicate, trainable

_DEEPEST = 4  # dicts and objects within an attribute


class _Place(NamedTuple):
    """Where a tensor is kept. To empty it, an attribute is set to None and an entry removed."""

    table: dict
    key: Any
    is_attribute: bool


def without_caches(model: nn.Module, batch: Batch) -> nn.Module:
    """The model, or a copy without the tensors that a training pass drops or computes anew.

    They are kept if either mode proves unable to do without them.
    """
    if not (before := _places(model)):
        return model
    weights = trainable(model)
    generators = GeneratorSet.with_torch(HOST_GENERATORS, next(iter(weights.values())).device)
    # The inspection says what is wrong with a model that fails.
    with contextlib.suppress(Exception), generators.kept(), uncompiled():
        call(probe := _probe(model), batch.map(Tensor.clone))
        lasting = {path for path, at in _places(probe).items() if at.table[at.key].is_leaf}
        if stale := before.keys() - lasting:
            emptied = replicate(model, weights)
            for table, key, is_attribute in map(_places(emptied).__getitem__, stale):
                del table[key]
                if is_attribute:
                    table[key] = None
            for training in (True, False):
                call(_probe(emptied).train(training), batch.map(Tensor.clone))
            return emptied
    return model


def _probe(model: nn.Module) -> nn.Module:
    """A copy in training mode, with weights of its own."""
    return replicate(model, {n: p.detach().clone() for n, p in trainable(model).items()}).train()


def _places(model: nn.Module) -> dict[tuple, _Place]:
    """The real-valued tensors that it keeps outside its `state_dict`, by their paths."""
    found: dict[tuple, _Place] = {}
    for name, layer in model.named_modules():
        # The older reparametrisations keep their `weight` up to date by a hook.
        if not (compat.forward_pre_hooks(layer) or isinstance(layer, torch.jit.ScriptModule)):
            found.update(_within(vars(layer), (name,), True, layer))
    saved = set(map(id, model.state_dict(keep_vars=True).values())) if found else set()
    return {path: at for path, at in found.items() if id(at.table[at.key]) not in saved}


def _within(
    table: dict, path: tuple, is_attribute: bool, layer: nn.Module
) -> Iterator[tuple[tuple, _Place]]:
    for key, value in dict.items(table) if len(path) <= _DEEPEST else ():
        if is_a(value, Tensor):
            if value.is_floating_point() and not is_a(value, nn.Parameter):
                yield (*path, key), _Place(table, key, is_attribute)
        elif is_a(value, dict):
            yield from _within(value, (*path, key), value is compat.own_buffers(layer), layer)
        elif not is_a(value, nn.Module) and (attributes := attributes_of(value)):
            yield from _within(attributes, (*path, key), True, layer)
