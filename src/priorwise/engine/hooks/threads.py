"""A small network's step is faster on one thread, as waking the others costs more than it saves."""

import contextlib

from priorwise._util.runtime import single_thread
from priorwise.engine.loop import Hook, Loop
from priorwise.engine.step import Step

_MOST_WORK = 2**20  # multiplications in a forward pass


class SingleThread(Hook):
    """Trains on the `fewest_threads` that suit the step."""

    def running(self, loop: Loop) -> contextlib.AbstractContextManager:
        return fewest_threads(loop.step)


def fewest_threads(step: Step) -> contextlib.AbstractContextManager:
    """One thread, if the step is small and runs no code whose work cannot be counted."""
    job, budget = step.job, step.job.schedule.budget
    work = job.info.size * budget.batch_size * len(step.factors) * budget.draws
    is_known = job.data.training.in_memory is not None and not step.runner.runs_user_code
    is_small = step.factors.is_cpu and is_known and work <= _MOST_WORK
    return single_thread() if is_small else contextlib.nullcontext()
