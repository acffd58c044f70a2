"""Whether a fit gets the default posterior of networks, and how it will be trained and checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from priorwise.curvature import MOST_OUTPUTS
from priorwise.engine.options import Options
from priorwise.engine.run import Data
from priorwise.models.inspection.info import BATCH_SIZE, ModelInfo
from priorwise.objective.losses import Loss, Tokens
from priorwise.objective.penalties.penalty import as_penalty

_FEWEST_ROWS, _FEWEST_VALIDATION_ROWS = 2, 20
_MOST_FOLDS, _WANTED_ROWS = 4, 250  # held out, in all the folds together
_USUAL_FOLD, _LARGEST_FOLD = 250, 1_000
_FEWEST_ROWS_WITHOUT_PILOT = 20_000  # of which the largest fold is too small a share to be missed
_COSTLY_WORK = 2**26  # multiplications in a step
_MOST_COST = 2.5  # of the pilot and the fit together, in fits of one network
_CHEAP_WORK, _CHEAP_COPY = 2**18, 0.2  # multiplications in a step, and then the cost of a copy
# Beside a noise from held-out rows, the best factor is near 0.3 at any size and level of noise. The
# first of these is preferred. Few exact rows need a far closer fit, which the last one gives.
_ONLY_FACTOR, _FACTORS, _FACTORS_FOR_FEW_ROWS = (0.4,), (0.7, 0.15), (0.3, 0.003)
_FEW_ROWS = 128
_ROWS_PER_FACTOR = 60  # with fewer, or more layers, a constant would cost less than any function
_LEAST_SHARE_OF_STEPS, _ROWS_FOR_ALL_STEPS = 0.35, 300  # fewer rows are fitted sooner


@dataclass(frozen=True)
class Plan:
    """How the default posterior is made.

    Attributes:
        trains_points: whether the mean is a point estimate, beside a noise that held-out rows set.
            Otherwise it is that of a mean-field posterior, whose weight noise regularises it.
        factors: the candidates, of which held-out rows choose one. If there are none, the factor
            is the objective's.
        folds: the number of copies that a pilot run trains for each candidate, each without one
            fold. With none, the fit itself is checked: on the validation rows, or on a fold that
            it trains on only at the end.
        fold_rows: the rows in one fold, or 0 if the validation rows serve.
        share_of_steps: how many of the usual number of steps the budget leaves to each copy.
        has_few_rows: whether they are so few that they might be interpolated.
    """

    trains_points: bool
    factors: tuple[float, ...]
    folds: int
    fold_rows: int
    share_of_steps: float
    has_few_rows: bool


def plan_default(info: ModelInfo, options: Options, loss: Loss, data: Data) -> Plan | None:
    """The plan, or None if the user has chosen a family or the posterior must stay mean-field."""
    if not (_leaves_family_open(options) and _can_be_linearised(info, loss, data)):
        return None
    rows, validation = data.training.rows, data.validation
    # A factor that is given alone was chosen for a mean-field posterior, as by a sweep.
    has_own_prior, has_own_factor = (
        options.penalty is not None,
        options.factor not in (None, "auto"),
    )
    trains_points = loss.output_in_target_units and (has_own_prior or not has_own_factor)
    is_automatic = not has_own_factor and (options.factor == "auto" or not has_own_prior)
    factors: tuple[float, ...] = ()
    if is_automatic and (trains_points or not loss.can_be_calibrated):
        factors = _FACTORS_FOR_FEW_ROWS if rows <= _FEW_ROWS else _FACTORS

    fold_rows = min(math.ceil(rows / _MOST_FOLDS), max(_USUAL_FOLD, rows // 10), _LARGEST_FOLD)
    folds = min(_MOST_FOLDS, rows, math.ceil(_WANTED_ROWS / fold_rows))
    work = info.work_per_row * min(rows, options.batch_size or BATCH_SIZE)
    is_cheap = work <= _CHEAP_WORK
    # No checkpoint holds a pilot, so a long job does without one as soon as it can spare a fold.
    fewest_rows = _FEWEST_ROWS_WITHOUT_PILOT // (10 if work >= _COSTLY_WORK else 1)
    is_large = rows >= fewest_rows and options.epochs != 1
    if is_large or (options.epochs is not None and not is_cheap):  # steps that cannot be shortened
        factors, folds = factors and _ONLY_FACTOR, 0 if is_large else min(folds, 2)
    highest = rows / (_ROWS_PER_FACTOR * (info.depth - 1) ** 2)
    factors = tuple(min(factor, highest / 3**index) for index, factor in enumerate(factors))
    if info.is_warm:  # its weights have seen the rows that the fit itself would hold out
        folds = max(1, folds)
    if validation is not None and validation.rows >= _FEWEST_VALIDATION_ROWS:
        folds = fold_rows = 0
    copies = len(factors) * (len(factors) > 1) if not folds else folds * max(1, len(factors))
    cost = 1 + min(1, copies) + max(0, copies - 1) * (_CHEAP_COPY if is_cheap else 1.0)
    needed = max(_LEAST_SHARE_OF_STEPS, rows / _ROWS_FOR_ALL_STEPS)
    share = min(1.0, needed, _MOST_COST / cost)
    return Plan(trains_points, factors, folds, fold_rows, share, rows <= _FEW_ROWS)


def _leaves_family_open(options: Options) -> bool:
    """Whether no argument names a family, or only has a meaning for a mean-field one."""
    stated = (options.family, options.members, options.start, options.init_sigma)
    if any(each is not None for each in stated) or options.epochs == 0 or options.factor == 0:
        return False
    given = options.penalty.values() if isinstance(options.penalty, Mapping) else [options.penalty]
    terms = [term for each in given if each is not None for _, term in as_penalty(each).terms]
    return all(term.kl_prior is not None for term in terms)


def _can_be_linearised(info: ModelInfo, loss: Loss, data: Data) -> bool:
    """Whether it is a new network with hidden layers, whose rows can be scored one by one."""
    output, source = info.output, data.training
    if info.depth <= 1 or info.fine_tuning or loss.likelihood is None or source.is_sharded:
        return False
    if (
        loss.mixes_draws
        or isinstance(loss.likelihood, Tokens)  # as at any real vocabulary
        or not isinstance(output, Tensor)
        or info.batch.ragged_rows
        or len(output) != info.batch.rows
    ):
        return False
    is_dense = all(not tensor.is_sparse for _, tensor in info.batch.named())
    has_one_shape = output.ndim <= 2 or source.in_memory is not None
    is_few = output[0].numel() <= MOST_OUTPUTS
    return is_dense and has_one_shape and is_few and source.rows >= _FEWEST_ROWS
