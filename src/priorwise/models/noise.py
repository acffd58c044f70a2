"""A model's own randomness: the generators that it draws from, and how to make it repeat."""

import concurrent.futures
import contextlib
import io
import os
import random
import re
import threading
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch

from priorwise._util import compat
from priorwise._util.randomness import GENERATOR_TYPES, HOST_GENERATORS, GeneratorSet
from priorwise._util.runtime import seeded_alone
from priorwise.models.reach import Reach, is_a

_DRAWING_NAMES = re.compile("rand|bernoulli|multinomial|r?sample$")
# What can give Python a new number at each pass, from no state that can be watched.
_UNWATCHABLE_OBJECTS = (Iterator, random.SystemRandom, concurrent.futures.Executor)
_UNWATCHABLE_CLASSES = (*GENERATOR_TYPES, threading.Thread, concurrent.futures.Executor)
_UNWATCHABLE_MODULES = ("time", "secrets", "uuid")
_SCRIPTED_NUMBER = re.compile(r"\b(int|float|bool|complex|number|Scalar|str)\b")


class Noise:
    """The generators that a model can reach: the global ones, and any that it holds or names.

    Attributes:
        own: the generators that were found through the model.
        is_watchable: whether a pass that moves none of them has drawn no random number.
        is_used: whether a pass has been seen to move one.
    """

    def __init__(self, reach: Reach, device: torch.device) -> None:
        self.own, self.is_used = own_generators(reach), False
        self.is_watchable = reach.is_complete and not any(map(_is_unwatchable, reach.values))
        # They are slow to read, and torch's own layers never use them.
        host = HOST_GENERATORS if reach.has_user_code or compat.has_global_hooks() else ()
        self._generators = GeneratorSet.with_torch([*self.own, *host], device)
        self._names_a_draw = bool(self.own) or any(map(_DRAWING_NAMES.match, reach.names))

    def repeatably(self, run: Callable[[], Any], seed: Callable[[], int]) -> Any:
        """The result of a pass, with any noise taken from the seed. No generator is left moved.

        The generators of the process are not written to until a model proves to draw from them.
        """
        if not self.is_used:
            before, result = self._generators.state(), run()
            if self._generators.is_at(before) or self._was_another_thread(result, run):
                return result
            self.is_used = True
            self._generators.restore(before)
        with self._seeded(seed()):
            return run()

    def _was_another_thread(self, result: Any, run: Callable[[], Any]) -> bool:
        if threading.active_count() == 1 or self._names_a_draw:
            return False
        again = run()
        try:
            torch.testing.assert_close(again, result, rtol=0, atol=0, equal_nan=True)
        except (AssertionError, TypeError):
            return False
        return True

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        with seeded_alone(), self._generators.kept():
            self._generators.seed(seed)
            yield


def own_generators(reach: Reach) -> list:
    """The generators among what a model reaches, each once."""
    found = {id(each): each for each in reach.values if is_a(each, GENERATOR_TYPES)}
    return [each for each in found.values() if not is_a(each, random.SystemRandom)]


def _is_unwatchable(value: Any) -> bool:
    if is_a(value, type):
        return issubclass(value, _UNWATCHABLE_CLASSES)
    if not callable(value):
        return is_a(value, _UNWATCHABLE_OBJECTS) and not is_a(value, io.IOBase)
    if is_a(value, torch.jit.ScriptModule):
        value = getattr(value, "forward", None)
    if is_a(value, torch.jit.ScriptFunction | torch.ScriptMethod):
        schema: Any = getattr(value, "schema")  # noqa: B009
        return any(_SCRIPTED_NUMBER.search(str(each.type)) for each in schema.returns)
    is_source = value is np.random.default_rng or value is os.urandom
    is_function = is_a(value, FunctionType | BuiltinFunctionType)
    return is_source or (is_function and value.__module__ in _UNWATCHABLE_MODULES)
