"""A small network's step is faster on one thread, as waking the others costs more than it saves."""

import contextlib

from priorwise._util.runtime import single_thread
from priorwise.engine.loop import Hook, Loop

_MOST_WORK = 2**20  # multiplications in a forward pass


class SingleThread(Hook):
    """Trains on one thread if a step is small, and runs no code whose work cannot be counted."""

    def running(self, loop: Loop) -> contextlib.AbstractContextManager:
        step, budget = loop.step, loop.job.schedule.budget
        work = loop.job.info.size * budget.batch_size * len(step.factors) * budget.draws
        is_known = loop.data.in_memory is not None and not step.runner.runs_user_code
        is_small = step.factors.is_cpu and is_known and work <= _MOST_WORK
        return single_thread() if is_small else contextlib.nullcontext()
