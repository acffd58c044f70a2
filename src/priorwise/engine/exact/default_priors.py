"""Weak priors, in the right units, for a statistical model's parameters that have only a start.

Such parameters are not standardised, since nothing says which units each has. N(0, 1) would then
overrule the data wherever a parameter is far from 1 in size. So a search without priors finds each
one's size and standard error first, and a prior is widened until it covers both.
"""

import dataclasses
from collections.abc import Mapping

from torch import Tensor
from torch.distributions import Distribution, LogNormal, Normal

from priorwise._util.patterns import assign
from priorwise._util.randomness import forked_rng
from priorwise.engine.exact.stage import all_rows, is_affordable_to_search
from priorwise.engine.job import Job
from priorwise.engine.objective import bind
from priorwise.engine.options import Options
from priorwise.engine.run import Data, Run
from priorwise.engine.schedules import choose_schedule
from priorwise.errors import PriorwiseError
from priorwise.models.inspection.info import ModelInfo
from priorwise.models.statistical import Model
from priorwise.objective.block import Site
from priorwise.objective.penalties import KL

_MOST_WEIGHTS = 200
_STANDARD_ERRORS = 3.0  # a prior this much wider than the data's narrows the posterior by 5%
# The search's priors only keep it finite. With an error near their width, the data say nothing.
_VAGUE_SD, _LARGEST_ERROR = 1e12, 1e9
_VAGUE_LOG_SD, _LARGEST_LOG_ERROR = 30.0, 2.0


def with_default_priors(info: ModelInfo, run: Run, data: Data) -> ModelInfo:
    """`info`, with a prior for each bare parameter whose usual default is too narrow."""
    if not (sites := _open_sites(info, run)):
        return info
    with forked_rng(0, run.like.device):
        estimates = _estimates(info, run, data)
    priors = {
        site.name: prior
        for site in sites
        if (prior := _prior(site, info.weights[site.name], estimates.get(site.name))) is not None
    }
    return dataclasses.replace(info, default_priors=priors) if priors else info


def _open_sites(info: ModelInfo, run: Run) -> list[Site]:
    """The parameters of a small statistical model whose prior is left to us."""
    options, model = run.options, info.model
    is_bare = isinstance(model, Model) or all(p.ndim <= 1 for p in model.parameters())
    if not (is_bare and info.is_shallow) or info.size > _MOST_WEIGHTS or run.standardisation.units:
        return []
    if options.factor == 0 or not isinstance(options.penalty, Mapping | None):
        return []
    if run.checkpoint and "family" in (run.checkpoint.header() or {}):  # of an earlier release
        return []
    given = assign(options.penalty, info.aliases) if options.penalty else {}
    return [s for s in info.sites if not (s.name in given or s.name in info.priors or s.pretrained)]


def _estimates(info: ModelInfo, run: Run, data: Data) -> dict[str, tuple[Tensor, Tensor]]:
    """Each parameter's value at the peak nearest its start, and its standard error there.

    Both are of a positive parameter's logarithm. There are none if the search finds no peak.
    """
    # These are slow to import, and a network needs none of them.
    from priorwise.engine.exact.target import Target
    from priorwise.exact.modes import climb
    from priorwise.exact.whitening import Whitening

    vague = {
        site.name: KL(LogNormal(0.0, _VAGUE_LOG_SD) if site.positive else Normal(0.0, _VAGUE_SD))
        for site in info.sites
        if site.name not in info.priors
    }
    run = dataclasses.replace(run, options=Options(loss=run.options.loss, penalty=vague))
    try:
        objective = bind(info, run.options, data)
        schedule = choose_schedule(info, objective, run.options, data.training)
        job = Job(run, data, info, [objective], schedule)
        has_member_weights = info.batch.weight is not None and info.batch.weight.ndim > 1
        if objective.loss.mixes_draws or has_member_weights or not (batches := all_rows(job)):
            return {}
        target = Target(job, batches, integrates=True)
        if not is_affordable_to_search(job, target.outputs):
            return {}
        start = target.coordinates.start
        mode = climb(target.energy, Whitening.diagonal(start, start.abs().clamp(min=1)), len(start))
    except PriorwiseError:  # the fit itself says what is wrong
        return {}
    if not mode.is_regular:
        return {}
    peak = mode.whitening
    # A parameter without a prior of its own is a coordinate, or the exponential of one.
    sizes = [shape.numel() for shape in target.coordinates.shapes]
    pieces = zip(peak.centre.split(sizes), peak.root.norm(dim=0).split(sizes), strict=True)
    return dict(zip((each.name for each in target.coordinates.parameters), pieces, strict=True))


def _prior(
    site: Site, start: Tensor, estimate: tuple[Tensor, Tensor] | None
) -> Distribution | None:
    """The prior nearest the usual one that covers the estimate, or else the start."""
    value, error = (start.log() if site.positive else start).flatten(), 0.0
    if estimate is not None:
        is_known = estimate[1] < (_LARGEST_LOG_ERROR if site.positive else _LARGEST_ERROR)
        if is_known.any():
            value, error = estimate[0][is_known], float(estimate[1][is_known].max())
    if not value.isfinite().all():
        return None
    if not site.positive:
        sd = _rounded(max(float(value.abs().max()), _STANDARD_ERRORS * error))
        return Normal(0.0, sd) if sd > max(1.0, site.spread) else None
    low, high = float(value.min()), float(value.max())
    sd = _rounded(max(1.0, (high - low) / 2, _STANDARD_ERRORS * error))
    centre = round(min(low + sd, max(0.0, high - sd)), 1)
    return LogNormal(centre, sd) if (centre, sd) != (0, 1) else None


def _rounded(value: float) -> float:
    """To two digits, so that a summary can show it, and rounding errors do not change it."""
    return float(f"{value:.2g}")
