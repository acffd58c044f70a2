"""The global generators, which shuffling, dropout and users' augmentations draw from."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch


@contextlib.contextmanager
def forked_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's generators, and leaves them afterwards as they were."""
    with rewound_rng(device):
        torch.default_generator.manual_seed(seed % 2**64)
        if device.type != "cpu":
            state = torch.Generator(device).manual_seed(seed % 2**64).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def rewound_rng(device: torch.device) -> contextlib.AbstractContextManager:
    """Leaves torch's generators as they were, so that what follows draws the same numbers."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def derive_seed(*numbers: int) -> int:
    """A seed for each tuple of numbers. Torch's CPU generator reads only 32 bits of one."""
    return int(np.random.SeedSequence([n % 2**64 for n in numbers]).generate_state(1)[0])


class Generators:
    """Torch's, Python's, NumPy's, and any that a DataLoader has of its `own`."""

    def __init__(self, device: torch.device, own: Sequence[torch.Generator]) -> None:
        self._device, self._torch = device, [torch.default_generator, *own]
        self._module = None if device.type == "cpu" else torch.get_device_module(device)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Leaves them all as they were."""
        before = self.state()
        try:
            yield
        finally:
            self.restore(before)

    def state(self) -> dict[str, Any]:
        numpy: Any = np.random.get_state()
        return {
            "torch": [generator.get_state() for generator in self._torch],
            "device": self._module and self._module.get_rng_state(self._device),
            "python": random.getstate(),
            "numpy": [numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for generator, saved in zip(self._torch, state["torch"], strict=True):
            generator.set_state(saved)
        if self._module and state["device"] is not None:
            self._module.set_rng_state(state["device"], self._device)
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words), gauss))
        kind, keys, *rest = state["numpy"]
        np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))


HOST_GENERATORS = (random, np.random)  # Python's and NumPy's global ones, by their modules
GENERATOR_TYPES = (
    torch.Generator,
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
)


class _Access(NamedTuple):
    """One generator's methods, under common names."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


class GeneratorSet:
    """Generators of any of `GENERATOR_TYPES`, to watch, to seed and to put back."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self._each = [*map(_access, generators)]

    @classmethod
    def with_torch(cls, generators: Sequence[Any], device: torch.device) -> Self:
        """These, and then torch's global ones for the CPU and `device`."""
        found = cls([*generators, torch.default_generator])
        if device.type != "cpu":
            module = torch.get_device_module(device)
            get = functools.partial(module.get_rng_state, device)

            def put(state: torch.Tensor) -> None:
                module.set_rng_state(state, device)

            def seed(number: int) -> None:
                put(torch.Generator(device).manual_seed(number).get_state())

            found._each.append(_Access(get, put, seed))
        return found

    def state(self) -> list:
        return [each.get() for each in self._each]

    def is_at(self, state: list) -> bool:
        """Whether none has moved since `state`."""
        return all(map(_is_equal, self.state(), state))

    def restore(self, state: list) -> None:
        for each, saved in zip(self._each, state, strict=True):
            each.set(saved)

    def seed(self, seed: int) -> None:
        """Gives each a stream of its own."""
        seeds = np.random.SeedSequence(seed).generate_state(len(self._each)).tolist()
        for each, number in zip(self._each, seeds, strict=True):
            each.seed(number)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Leaves them afterwards as they were."""
        before = self.state()
        try:
            yield
        finally:
            self.restore(before)


def _access(generator: Any) -> _Access:
    if isinstance(generator, torch.Generator):
        return _Access(generator.get_state, generator.set_state, generator.manual_seed)
    if generator is random or isinstance(generator, random.Random):
        return _Access(generator.getstate, generator.setstate, generator.seed)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        get = functools.partial(generator.get_state, legacy=False)
        return _Access(get, generator.set_state, generator.seed)
    bits = getattr(generator, "bit_generator", generator)
    put = functools.partial(setattr, bits, "state")
    return _Access(lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(map(_is_equal, first.values(), second.values()))
    if isinstance(first, torch.Tensor):
        first, second = first.numpy(), second.numpy()
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    return bool(first == second)
