"""`fit`, the way in to training. Each line of its body is a stage, from `engine`."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from priorwise.engine.distributed.choice import choose_step
from priorwise.engine.exact.default_priors import with_default_priors
from priorwise.engine.exact.stage import is_linearised_instead, solved_exactly
from priorwise.engine.hooks.choice import default_hooks
from priorwise.engine.job import Job
from priorwise.engine.loop import Loop
from priorwise.engine.objective import bind
from priorwise.engine.options import Options
from priorwise.engine.recovery import train_or_recover
from priorwise.engine.run import Data, Run
from priorwise.engine.schedules import choose_schedule
from priorwise.engine.units.stage import with_units
from priorwise.results import Posterior


def fit(
    model: nn.Module | Posterior,
    data: Any,
    *,
    loss: Any = None,
    penalty: Any = None,
    family: Any = None,
    factor: Any = None,
    pretrained: Any = None,
    random: Any = None,
    members: int | None = None,
    start: Mapping[str, Any] | None = None,
    validation: Any = None,
    sample_weight: Any = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    schedule: str = "cosine",
    init_sigma: float | Mapping[str, Any] | None = None,
    draws: int | None = None,
    antithetic: bool = True,
    autocast: torch.dtype | None = None,
    cuda_graphs: bool = True,
    callbacks: Any = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    distributed: str | bool | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Posterior:
    """Minimises  sum of E_q[loss] over the examples + factor * penalty(q)  over q in a family.

    It trains a copy of `model`, from its present weights and on its device. Unless a `penalty` is
    given, it standardises real inputs and targets for that, and answers in their own units.

    `model` may be an earlier posterior. The fit then starts at its weights, takes fewer steps, and
    keeps its loss, penalty, family and factor unless you give others. The prior stays the prior, so
    pass all the rows. To learn from new rows alone, see `Posterior.as_prior`.

    Args:
        data: `(x, y)` as arrays or tensors, or a Dataset or DataLoader of such pairs.
        loss: one of `pw.losses`. By default, categorical for integer targets and Gaussian with
            learned noise for floats.
        penalty: a `Penalty`, a formula, or a dict of them by name pattern. By default, a KL to
            the fan-in prior, or for pretrained weights to a prior centred on them.
        family: a name, one of `pw.families`, or a dict of them by name pattern. By default, a
            network gets a calibrated linearised Gaussian, and any other model its true posterior.
        factor: the penalty's weight against the summed loss: a number, "auto", "heuristic",
            "heuristic-rescaled" or a `pw.Heuristic`. It is 1 unless `penalty` is left out for a
            network with hidden layers: held-out rows then choose it. See `posterior.factor`.
        pretrained: True, False or name patterns. By default it is told from the weights.
        random: name patterns, or "last" for the last layer. The rest train as points. By
            default all are random, or with LoRA its A matrices.
        members: fits this many posteriors from different starts, which predict as a mixture.
        start: for members or particles, starting values by parameter name, one row each.
        validation: data like `data`. The epoch that predicts them best is returned.
        sample_weight: how many times each example counts, or a row of that for each member.
        epochs: passes over the data. By default at least 20, and enough for 4,000 steps.
        batch_size: the most rows in a batch, by default 128, or 1% of a shallow model's data if
            that is more. A DataLoader keeps its own.
        lr: Adam's largest step, for the means and a network's log-scales. By default each
            layer gets its own.
        schedule: "cosine", or "constant" for steps that keep their size.
        init_sigma: the starting scale, or a dict of numbers or tensors by name pattern. By
            default it suits each layer.
        draws: draws of the weights per step: 1 for a network, up to 16 for a shallow model.
        antithetic: whether an even number of draws comes in mirrored pairs.
        autocast: `torch.bfloat16` runs a float32 model's products in that format.
        cuda_graphs: whether steps on a GPU may be replayed as graphs.
        callbacks: functions of a `pw.callbacks.State`, called after each scored epoch. One that
            returns True stops the fit.
        checkpoint: a file to save the whole run in: now and then, on SIGTERM, and at the end.
        checkpoint_every: steps between checkpoints. By default, about a minute's.
        resume: whether to go on from `checkpoint`, if it exists.
        distributed: under torchrun, "ddp" (the default), "fsdp", "members", or False.
        seed: fixes the result. By default it is drawn from torch's global generator.
        progress: whether to show progress on standard error.
    """
    run = Run.for_fit(model, Options.among(locals()))
    with run.isolated():
        run = with_units(run, data)
        job = _job(run, run.read(data))
        if solved := solved_exactly(job, Posterior):  # a statistical model needs no training
            return solved
        if is_linearised_instead(job):
            job = _job(job.run.with_options(family="linearised"), job.data)
        return train_or_recover(_loop(job), lambda run, rows: _loop(_job(run, rows)))


def _job(run: Run, rows: Data) -> Job:
    info = with_default_priors(run.inspect(rows), run, rows)
    objective = bind(info, run.options, rows)
    search = choose_schedule(info, objective, run.options, rows.training)
    return Job(run, rows, info, [objective], search)


def _loop(job: Job) -> Loop[Posterior]:
    step = choose_step(job)
    return Loop(step, default_hooks(step), Posterior)
