"""The seeds that users pass."""

import torch

from priorwise._util.checks import count


def as_seed(seed: int) -> int:
    """Checked, and within the range that torch's generators take."""
    return count("seed", seed, least=0) % 2**64


def seed_or_any(seed: int | None) -> int:
    """None takes one from torch's global generator."""
    return int(torch.randint(2**62, ())) if seed is None else as_seed(seed)
