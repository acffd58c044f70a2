"""Which of a model's parameters were trained before, judged from their values alone.

Every usual initialisation draws a matrix's entries independently, or makes its rows orthogonal.
Training makes them correlated. Looking only at signs ignores the scheme's scale and shape.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from priorwise._util.compat import CONVOLUTION
from priorwise._util.patterns import select

_FEWEST_MATRICES, _FEWEST_WEIGHTS = 8, 1_000_000  # a model with less of both is simply refitted
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 256, 1_024
# P-values. One proof or many hints show that the model was trained; a hint then marks a matrix.
_PROOF, _HINT, _FEWEST_HINTS = 1e-30, 1e-6, 3
_HEAVY_TAILS = 6.0  # standard errors of kurtosis
_FEWEST_FOR_TAILS = 1_000
_EQUAL_LENGTHS = 1e-3
_SMOOTH = 0.5  # the cosine between neighbouring rows


class Pretraining(NamedTuple):
    """The names of the `pretrained` parameters, frozen ones included, and whether they make up
    so much of the network that a fit only has to adjust it."""

    pretrained: frozenset[str] = frozenset()
    fine_tuning: bool = False


def detect_pretrained(model: nn.Module, given: Any = None) -> Pretraining:
    """Finds the pretrained parameters. `given` is None to look, a boolean, or name patterns."""
    weights = {name: p.detach() for name, p in model.named_parameters() if p.numel()}
    if given is None:
        names = _trained({name: w for name, w in weights.items() if w.is_floating_point()})
        names -= _held_by(model, _is_single_unit)
    elif isinstance(given, bool):
        names = set(weights if given else ())
    else:
        names = select("pretrained", given, _aliases(model, weights))
    # Tables of word vectors, or one matrix alone, leave the whole network to be learned.
    matrices = {name for name, weight in weights.items() if _is_matrix(weight)}
    layers = len(matrices if matrices <= names else matrices & names - _held_by(model, _is_table))
    share = sum(weights[name].numel() for name in names) / sum(map(Tensor.numel, weights.values()))
    return Pretraining(frozenset(names), layers > 1 and share >= 0.5)


def is_freshly_initialised(weight: Tensor) -> bool:
    """Whether a matrix just fills one of the ranges that torch's layers start in.

    A few steps of training take some entry outside, long before `detect_pretrained` could tell.
    """
    if weight.ndim < 2:
        return False
    inputs, outputs = weight[0].numel(), weight[:, 0].numel()
    squared_bounds = [1 / inputs]
    if weight.numel() > 400:  # attention's and recurrent layers'; fewer entries could fit by chance
        squared_bounds += [6 / (inputs + outputs), *(gates / outputs for gates in (1, 3, 4))]
    shares = (float(weight.abs().max()) / math.sqrt(bound) for bound in squared_bounds)
    return any(1 - 8 / weight.numel() <= share <= 1 + 1e-6 for share in shares)


def _is_table(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag)


def _is_single_unit(layer: nn.Module) -> bool:
    """Whether a dense layer has one output or input, as a head for regression has.

    It has no rows to compare. Unlike a normalisation it starts at random, so its values are mute.
    """
    dense = isinstance(layer, nn.Linear | CONVOLUTION)
    return dense and not any(map(_is_matrix, layer.parameters()))


def _held_by(model: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> set[str]:
    layers = filter(is_wanted, model.modules())
    held = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return {name for name, parameter in model.named_parameters() if id(parameter) in held}


def _aliases(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, list[str]]:
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return {name: names[id(model.get_parameter(name))] for name in weights}


def _trained(weights: dict[str, Tensor]) -> set[str]:
    """The parameters whose values show training, if the model as a whole does."""
    matrices = [name for name, weight in weights.items() if _is_matrix(weight)]
    size = sum(map(Tensor.numel, weights.values()))
    if len(matrices) < _FEWEST_MATRICES and size < _FEWEST_WEIGHTS:
        return set()
    evidence = {name: _examine(weights[name]) for name in matrices}
    p_values = [found.p_value for found in evidence.values() if not found.designed]
    hints = sum(p_value < _HINT for p_value in p_values)
    if min(p_values, default=1) > _PROOF and hints < max(_FEWEST_HINTS, len(matrices) / 3):
        return set()
    verdicts = {n: found.p_value < _HINT or found.heavy_tails for n, found in evidence.items()}
    return {name for name, verdict in verdicts.items() if verdict} | _vectors(weights, verdicts)


def _is_matrix(weight: Tensor) -> bool:
    return sum(length > 1 for length in weight.shape) > 1


def _vectors(weights: dict[str, Tensor], verdicts: dict[str, bool]) -> set[str]:
    """The pretrained vectors, given the verdict on each matrix.

    A vector follows its layer's matrices. In a layer with none, such as a normalisation, it is
    pretrained if it has left its constant start and the nearest module around it that has
    matrices has a pretrained one.
    """
    layers: dict[str, bool] = {}
    for name, verdict in verdicts.items():
        layers[_layer(name)] = verdict or layers.get(_layer(name), False)

    def is_among_pretrained(layer: str) -> bool:
        around = [found for name, found in verdicts.items() if name.startswith(f"{layer}.")]
        if around or not layer:
            return any(around or verdicts.values())
        return is_among_pretrained(_layer(layer))

    return {
        name
        for name, weight in weights.items()
        if name not in verdicts
        and layers.get(
            _layer(name), bool(weight.amin() < weight.amax()) and is_among_pretrained(_layer(name))
        )
    }


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


class _Evidence(NamedTuple):
    """What one matrix shows of having been trained."""

    p_value: float = 1.0  # of rows as correlated as these, were the signs independent
    heavy_tails: bool = False
    designed: bool = False  # whether a formula could explain the correlations as well


def _examine(weight: Tensor) -> _Evidence:
    """Tests a matrix on evenly spaced rows and columns, so that a large one costs no more."""
    rows = _spaced(weight.squeeze(), _SAMPLE_ROWS).flatten(1).cpu().double()
    rows = rows[rows.any(1)]  # without padding
    if len(rows) < 2 or not rows.isfinite().all():
        return _Evidence()
    if _has_equal_lengths(rows):
        return _Evidence()  # built from a formula, as sinusoids, identities and ramps are
    # Some schemes repeat rows or columns, as for sub-pixel convolutions and paired units.
    sample = _distinct(_distinct(_spaced(rows.T, _SAMPLE_COLUMNS)).T)
    centred = sample - sample.median()
    p_value = _correlation_p_value(centred.sign().float())
    return _Evidence(p_value, _has_heavy_tails(centred), _looks_designed(rows))


def _has_equal_lengths(rows: Tensor) -> bool:
    lengths = rows.norm(dim=1)
    return len(rows) > 2 and bool((lengths / lengths.median() - 1).abs().median() < _EQUAL_LENGTHS)


def _looks_designed(rows: Tensor) -> bool:
    """Whether it looks like a mask, a graph, a table of distances or a bank of filters.

    A trained matrix has both signs, and along at least one axis its units come in no order.
    """
    one_sign = bool(rows.min() >= 0 or rows.max() <= 0)
    return one_sign or _has_equal_lengths(rows.T) or (_is_smooth(rows) and _is_smooth(rows.T))


def _is_smooth(rows: Tensor) -> bool:
    return bool((rows[1:] * rows[:-1]).sum() > _SMOOTH * rows.square().sum())


def _spaced(rows: Tensor, most: int) -> Tensor:
    return rows[:: math.ceil(len(rows) / most)]


def _distinct(rows: Tensor) -> Tensor:
    """One of each set of rows that are equal or opposite."""
    fingerprints = (
        rows * torch.arange(rows.shape[1], dtype=rows.dtype, device="cpu").sin().exp()
    ).sum(1)
    ordered, order = fingerprints.abs().sort()
    return rows[order[ordered.diff(prepend=ordered[:1] - 1) > 1e-12 * ordered]]


def _correlation_p_value(signs: Tensor) -> float:
    """The p-value of a chi-squared test that the rows' signs are independent, pair by pair."""
    signs = signs.T if len(signs) > signs.shape[1] else signs
    products, overlaps = (signs @ signs.T).triu(1), (signs.abs() @ signs.abs().T).triu(1)
    pairs = int(overlaps.count_nonzero())
    half = (products**2 / overlaps.clamp(min=1)).sum().double() / 2
    return float(torch.special.gammaincc(half.new_tensor(pairs / 2), half)) if pairs else 1


def _has_heavy_tails(centred: Tensor) -> bool:
    """Whether its tails are heavier than a Gaussian's, as no usual initialisation's are."""
    squares = centred[centred != 0] ** 2
    if len(squares) < _FEWEST_FOR_TAILS:
        return False
    kurtosis = squares.square().mean() / squares.mean() ** 2
    return bool((kurtosis - 3) * math.sqrt(len(squares) / 24) > _HEAVY_TAILS)
