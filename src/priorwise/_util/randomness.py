"""The global generators, which shuffling, dropout and users' augmentations draw from."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch


@contextlib.contextmanager
def forked_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch's generators, and leaves them afterwards as they were."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed % 2**64)
        if not on_cpu:
            state = torch.Generator(device).manual_seed(seed % 2**64).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def derive_seed(*numbers: int) -> int:
    """A seed for each tuple of numbers. Torch's CPU generator reads only 32 bits of one."""
    return int(np.random.SeedSequence([n % 2**64 for n in numbers]).generate_state(1)[0])


class Generators:
    """Torch's, Python's, NumPy's, and any that a DataLoader has of its `own`."""

    def __init__(self, device: torch.device, own: Sequence[torch.Generator]) -> None:
        self._device, self._torch = device, [torch.default_generator, *own]
        self._module = None if device.type == "cpu" else torch.get_device_module(device)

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
