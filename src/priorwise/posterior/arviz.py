"""A posterior as ArviZ's groups, with what its model comparison and predictive checks need."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise._util.randomness import forked_rng
from priorwise.data.batches import Batch
from priorwise.objective.block import Block
from priorwise.objective.families import Dirac
from priorwise.objective.losses.loss import per_row
from priorwise.posterior.contents import LOSS_PREFIX, Contents
from priorwise.posterior.outputs import SampledModel
from priorwise.posterior.predictor import predict
from priorwise.posterior.summary import readable


def to_arviz(contents: Contents, chains: Mapping[str, Tensor], batches: Sequence[Batch]) -> Any:
    """`chains` holds draws as (chain, draw, ...). Without `batches`, they are the only group."""
    try:
        import arviz
    except ImportError:
        raise ImportError("Export needs ArviZ. Install priorwise's `arviz` extra.") from None
    groups = {"posterior": readable(chains)}
    has_all = all(site.name in chains for q in contents.blocks for site in q.sites)
    if batches and has_all and contents.loss.likelihood is not None:
        with torch.no_grad(), forked_rng(0, contents.blocks[0].mu.device):
            groups |= _groups_of_data(contents, chains, batches)
    arrays: Any = {g: {n: t.cpu().numpy() for n, t in each.items()} for g, each in groups.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "More chains|Found chain dimension")
        is_old = arviz.__version__.startswith("0.")
        return arviz.from_dict(**arrays) if is_old else arviz.from_dict(arrays)


def _groups_of_data(
    contents: Contents, chains: Mapping[str, Tensor], batches: Sequence[Batch]
) -> dict[str, dict[str, Tensor]]:
    """Each row's log-likelihood, and a new observation of it, at each draw."""
    likelihood, shape = contents.loss.likelihood, next(iter(chains.values())).shape[:2]
    assert likelihood is not None
    draws = {name: each.flatten(0, 1) for name, each in chains.items()}
    learned = {
        n.removeprefix(LOSS_PREFIX): d for n, d in draws.items() if n.startswith(LOSS_PREFIX)
    }
    trained, blocks = draws | contents.units.unfolded(draws), []
    for q in contents.blocks:  # as particles, which are run in their order
        mu = torch.cat([trained[site.name].reshape(shape.numel(), -1) for site in q.sites], 1)
        blocks.append(Block(Dirac(), q.sites, mu, torch.zeros_like(mu)))
    model = SampledModel(dataclasses.replace(contents, blocks=blocks), shape.numel(), 0)
    target, densities, new = torch.cat([batch.target for batch in batches]), [], []
    for index, output in enumerate(predict(model, batches).outputs):
        own = {**contents.learned, **{name: each[index] for name, each in learned.items()}}
        distribution, observed = likelihood.read(output, target, **own)
        densities.append(per_row(likelihood.log_densities(distribution, observed)))
        new.append(distribution.sample())
    replicated = torch.stack(new).unflatten(0, shape)
    if new[0].numel() == target.numel():
        replicated = replicated.view(*shape, *target.shape)
    return {
        "log_likelihood": {"y": torch.stack(densities).unflatten(0, shape)},
        "posterior_predictive": {"y": replicated.squeeze(3) if replicated.ndim > 3 else replicated},
        "observed_data": {"y": target.squeeze(1) if target.ndim > 1 else target},
    }
