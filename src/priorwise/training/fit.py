"""The one way in to training."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from priorwise.errors import ObjectiveError
from priorwise.network.columns import check_columns, column_names
from priorwise.network.precision import own_precision
from priorwise.network.replica import trainable
from priorwise.network.sources import as_source
from priorwise.objective.checks import count, number
from priorwise.posterior import Posterior
from priorwise.training.choices import Choices
from priorwise.training.job import Job
from priorwise.training.loop import Loop


def fit(
    model: nn.Module,
    data: Any,
    *,
    loss: Any = None,
    penalty: Any = None,
    family: Any = "gaussian",
    factor: float | None = None,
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
    seed: int | None = None,
    progress: bool = True,
) -> Posterior:
    """Minimises  sum of E_q[loss] over the examples + factor * penalty(q)  over q in a family.

    It trains a copy of `model`, from its present weights and on its device.

    Args:
        data: `(x, y)` as arrays or tensors, or a Dataset or DataLoader of such pairs.
        loss: one of `pw.losses`. By default, categorical for integer targets and Gaussian with
            learned noise for floats.
        penalty: a `Penalty`, a formula, or a dict of them by name pattern. By default, a KL to
            the fan-in prior.
        family: a name, one of `pw.families`, or a dict of them by name pattern.
        factor: the penalty's weight against the summed loss. It is 1 unless `penalty` is left
            out for a network with hidden layers; `posterior.factor` then says what was chosen.
        members: fits this many posteriors from different starts, which predict as a mixture.
        start: for members or particles, starting values by parameter name, one row each.
        validation: data like `data`. The epoch that predicts them best is returned.
        sample_weight: how many times each example counts.
        epochs: passes over the data. By default at least 20, and enough for 4,000 steps.
        batch_size: the most rows in a batch, by default 128, or 1% of a plain model's data if
            that is more. A DataLoader keeps its own.
        lr: Adam's largest step, for the means and a network's log-scales. By default each
            layer gets its own.
        init_sigma: the starting scale of every weight, which by default suits each layer.
        draws: draws of the weights per step: 1 for a network, up to 16 for a plain model.
        antithetic: whether an even number of draws comes in mirrored pairs.
        seed: fixes the result. By default it is drawn from torch's global generator.
        progress: whether to show progress on standard error.
    """
    like = next(iter(trainable(model).values()))
    choices = Choices(
        loss,
        penalty,
        family,
        factor=None if factor is None else _factor(factor),
        epochs=None if epochs is None else count("epochs", epochs, least=0),
        batch_size=None if batch_size is None else count("batch_size", batch_size),
        lr=None if lr is None else number("lr", lr, above=0),
        init_sigma=init_sigma,
        draws=None if draws is None else count("draws", draws),
        antithetic=antithetic,
        schedule=schedule,
        members=None if members is None else count("members", members),
        start=start,
        columns=column_names(data),
        seed=int(torch.randint(2**31, ())) if seed is None else count("seed", seed, least=0),
    )
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        own_precision(like.device),
        _own_randomness(choices.seed, like.device),
    ):
        job = Job(model, as_source(data, like, "the data", weight=sample_weight), choices)
        held_out = None
        if validation is not None:
            check_columns(validation, choices.columns)
            held_out = as_source(validation, like, "the validation data")
            job.vet(held_out)
        return Loop(job, held_out).run(progress)


def _factor(given: Any) -> float:
    factor = number("factor", given)
    if factor < 0:
        raise ObjectiveError(f"factor must be 0 or more, not {factor:g}.")
    return factor


@contextlib.contextmanager
def _own_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds shuffling and dropout, and leaves the user's generators as they were."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed % 2**64)
        if not on_cpu:
            state = torch.Generator(device).manual_seed(seed % 2**64).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
