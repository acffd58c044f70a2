"""Picks the hooks that a job needs."""

from priorwise.engine.default_posterior.hook import default_posterior
from priorwise.engine.function_space.hook import ProcessPrior
from priorwise.engine.hooks.automatic_factor import AutomaticFactor
from priorwise.engine.hooks.baseline import Baseline
from priorwise.engine.hooks.checkpointing import Checkpointing, SameJobInEachProcess
from priorwise.engine.hooks.evidence import EvidenceBound
from priorwise.engine.hooks.linearisation import Linearisation
from priorwise.engine.hooks.particles import BatchNormSettling, Tracing
from priorwise.engine.hooks.precise import precise_hooks
from priorwise.engine.hooks.reporting import Callbacks, Progress
from priorwise.engine.hooks.threads import SingleThread
from priorwise.engine.loop import Hook
from priorwise.engine.step import Step


def default_hooks(step: Step) -> list[Hook]:
    """The hooks that this step's job needs, in the order that the loop calls them."""
    job, run = step.job, step.job.run
    hooks: list[Hook] = [SingleThread(), *precise_hooks(step)]
    if job.schedule.langevin:
        hooks.append(BatchNormSettling())
        if not job.objective.loss.mixes_draws:  # such particles divide the rows, and stay apart
            hooks.append(Tracing())
    if run.options.callbacks:
        hooks.append(Callbacks(run.options.callbacks))
    if job.objective.plan:
        hooks.append(default_posterior(step))
    elif automatic := AutomaticFactor.if_useful(step):
        hooks.append(automatic)
    if run.shows_progress and job.schedule.budget.epochs:
        hooks.append(Progress())
    if run.processes.size > 1:
        hooks.append(SameJobInEachProcess())
    if job.objective.function:
        hooks.append(ProcessPrior(job))
    elif any(group.linearised for group in job.objective.groups) and not job.objective.plan:
        hooks.append(Linearisation())
    if run.checkpoint:  # after all that it saves
        hooks.append(Checkpointing(run.checkpoint, run.options.checkpoint_every))
    return [*hooks, EvidenceBound(), Baseline()]
