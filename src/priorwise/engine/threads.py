"""A small network's step is faster on one thread, as waking the others costs more than it saves."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from priorwise.engine.job import Job

_MOST_WORK = 2**20  # multiplications in a forward pass


@contextlib.contextmanager
def fewest_threads(job: Job) -> Iterator[None]:
    """Only where no code of the user's runs in a step, whose work could not be counted."""
    step, before = job.step, torch.get_num_threads()
    work = job.size * job.batch_size * len(step.factors) * job.recipe.draws
    small = step.factors.is_cpu and step.members.by_hand and work <= _MOST_WORK
    # A new thread starts with the count set last, so fits side by side must leave it alone.
    alone = threading.current_thread() is threading.main_thread()
    if before == 1 or not (small and alone and job.data.in_memory):
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
