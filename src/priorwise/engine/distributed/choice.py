"""Picks the step that suits the way that a job's processes share it."""

from priorwise.engine.job import Job
from priorwise.engine.step import Step


def choose_step(job: Job) -> Step:
    """A step that is ready to run. The distributed ones are slow to import, so they wait."""
    mode = job.run.processes.mode
    if mode is None:
        return Step(job)
    if mode == "fsdp":
        from priorwise.engine.distributed.fsdp import ShardedStep

        return ShardedStep(job)
    from priorwise.engine.distributed.steps import DataParallelStep, MemberParallelStep

    return DataParallelStep(job) if mode == "ddp" else MemberParallelStep(job)
