"""The paths of Langevin particles, kept so that their mixing can be judged."""

from collections.abc import Mapping

import torch
from torch import Tensor

from priorwise.posterior.diagnostics import FEWEST_RECORDS

_MOST_FOLLOWED = 2**17  # weights times particles


class Trace:
    """Follows every parameter of a small model, and the smallest ones of a large model."""

    def __init__(self) -> None:
        self.records: dict[str, list[Tensor]] = {}

    def add(self, particles: Mapping[str, Tensor]) -> None:
        total = 0
        for name in sorted(particles, key=lambda name: particles[name].numel()):
            total += particles[name].numel()
            if total <= _MOST_FOLLOWED or total == particles[name].numel():
                self.records.setdefault(name, []).append(particles[name].clone())

    def paths(self) -> dict[str, Tensor]:
        long = {name: r for name, r in self.records.items() if len(r) >= FEWEST_RECORDS}
        return {name: torch.stack(records, dim=1) for name, records in sorted(long.items())}
