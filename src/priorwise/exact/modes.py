"""Finds the peaks of a distribution, each with its Laplace approximation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise.exact.descent import Descent, descend
from priorwise.exact.energy import Energy
from priorwise.exact.whitening import MOST_DENSE, Whitening

_DIFFERENCE = 0.05  # in sds. So wide a difference also gives a kink a useful curvature
_FIRST_SCALE = 1e-3  # of the prior's
_MOST_GROWTH = 1e3  # of a scale, in one round
_ROUNDS, _EVALUATIONS, _LARGE_EVALUATIONS = 25, 25, 500
_TOLERANCE = 1e-7  # nats
_MOST_RANK = 2_000
_MOST_MODES, _CANDIDATES_PER_START = 6, 8
_SEARCH_NANOSECONDS = 3e9
_NEGLIGIBLE = math.log(1e3)


class Mode(NamedTuple):
    """A peak at `whitening.centre`. Unless it `is_regular`, the search only gave up there."""

    whitening: Whitening
    value: float
    is_regular: bool

    @property
    def log_mass(self) -> float:
        return self.whitening.log_volume - self.value


def find_modes(energy: Energy, prior: Whitening, rank: int) -> list[Mode]:
    """The peaks that hold any mass, largest first. The search starts at the centre of `prior`.

    `rank` bounds the number of directions in which the data add curvature to the prior's.
    """
    modes = [climb(energy, prior, rank)]
    if energy.size > MOST_DENSE:
        return modes
    found = _from_far_and_wide(energy, prior, modes[0].whitening)
    # A lower peak can hold more mass if it is wider, but not if it is wider than the prior.
    room = max(0.0, prior.log_volume - modes[0].whitening.log_volume) + _NEGLIGIBLE
    attempts = 0 if modes[0].is_regular else _MOST_MODES - 1  # a spike's are all alike
    for index in found.values.argsort().tolist():
        point, value = found.points[index], float(found.values[index])
        best = min(mode.value for mode in modes)
        if value > best + room or attempts == _MOST_MODES:
            break
        if (found.arrived[index] or value < best - 1) and not _is_known(
            energy, point, value, modes
        ):
            mode, attempts = climb(energy, prior.at(point), rank), attempts + 1
            is_new = not _is_known(energy, mode.whitening.centre, mode.value, modes)
            modes += [mode] if is_new else []
    modes.sort(key=lambda mode: (not mode.is_regular, -mode.log_mass))
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _NEGLIGIBLE]


def _is_known(energy: Energy, point: Tensor, value: float, modes: list[Mode]) -> bool:
    """Whether a straight line leads from the point to a peak as high, over no valley."""
    shares = torch.linspace(0, 1, 10, device="cpu").to(point)[1:-1, None]
    for mode in modes:
        if value > mode.value - 1:
            values, _ = energy(point.lerp(mode.whitening.centre, shares))
            if values.max() < max(value, mode.value) + 0.1:
                return True
    return False


def _from_far_and_wide(energy: Energy, prior: Whitening, peak: Whitening) -> Descent:
    """Descents from the best of some random points, over the prior and at several distances."""
    evaluations = min(2 * _EVALUATIONS, int(_SEARCH_NANOSECONDS / energy.cost))
    candidates = _CANDIDATES_PER_START if evaluations > _CANDIDATES_PER_START else 1
    noise = peak.noise(energy.chains * candidates).view(4, -1, energy.size)
    spread = [peak.points(4 * noise[0]), peak.points(20 * noise[1])]
    spread += [prior.points(noise[2]), prior.points(0.25 * noise[3])]
    starts = torch.cat(spread).view(energy.chains, candidates, -1)
    best = energy(starts.flatten(0, 1))[0].view(energy.chains, -1).argmin(1)
    starts = starts[torch.arange(energy.chains, device="cpu"), best]
    return _descend(energy, peak, starts, evaluations, 1e-3)


def climb(energy: Energy, prior: Whitening, rank: int) -> Mode:
    """Newton's method, with a few steps of L-BFGS between measurements of the curvature."""
    if energy.size > MOST_DENSE:
        return _climb_large(energy, prior, rank)
    whitening = Whitening.diagonal(prior.centre, _FIRST_SCALE * prior.scale)
    value, stalls = math.inf, 0
    for _ in range(_ROUNDS):
        whitening, is_settled = _rewhitened(energy, whitening)
        found = _descend(energy, whitening, whitening.centre[None], _EVALUATIONS, _TOLERANCE)
        gain, value = value - float(found.values), float(found.values)
        whitening = whitening.at(found.points[0])
        stalls += not gain > 1e-3
        if stalls and is_settled:
            return Mode(whitening, value, True)
        if stalls > 3:
            break
    return _beyond_the_spike(energy, Mode(whitening, value, False), prior)


def _beyond_the_spike(energy: Energy, mode: Mode, prior: Whitening) -> Mode:
    """At a pole, such as a horseshoe's, the curvature says nothing of where the mass lies.

    Along each axis this finds the distance that holds the most mass per decade. For a Gaussian,
    that is its sd.
    """
    centre, distances = (
        mode.whitening.centre,
        torch.logspace(-7, 0.5, 16, device="cpu").to(prior.scale),
    )
    masses = []
    for distance in distances:
        moves = torch.diag(distance * prior.scale)
        values = energy(centre + torch.cat([moves, -moves]))[0].view(2, -1)
        masses.append(values.neg().logsumexp(0) + distance.log())
    wide = Whitening.diagonal(centre, distances[torch.stack(masses).argmax(0)] * prior.scale)
    value = float(energy(wide.points(wide.noise(energy.chains) / 2))[0].median())
    found = Mode(wide, value, False)
    return found if found.log_mass > mode.log_mass else mode


def _rewhitened(energy: Energy, old: Whitening) -> tuple[Whitening, bool]:
    """The whitening by the curvature at the centre, and whether `old` was already near it."""
    identity = torch.diag(torch.ones_like(old.scale))
    hessian = _curvature_along(energy, old, identity)
    if not hessian.isfinite().all():
        return Whitening.of_root(old.centre, old.root / 30), False
    values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
    # Far from a peak some curvatures are negative. Their sizes still make good steps.
    sds = values.abs().clamp(min=1e-14 * float(values.abs().max())).rsqrt().clamp(max=_MOST_GROWTH)
    is_settled = bool(values[0] > 0.2 and values[-1] < 5)
    return Whitening.of_root(old.centre, old.moves((vectors * sds).T)), is_settled


def _climb_large(energy: Energy, prior: Whitening, rank: int) -> Mode:
    """The same with the prior's curvature, plus the data's in the directions where it is most."""
    whitening = prior
    for _ in range(2):
        found = _descend(energy, whitening, whitening.centre[None], _LARGE_EVALUATIONS, _TOLERANCE)
        if whitening is not prior:
            break
        near = Whitening.diagonal(found.points[0], _FIRST_SCALE * prior.scale)

        def added(rows: Tensor, near: Whitening = near) -> Tensor:
            whole = _curvature_along(energy, near, rows) / _FIRST_SCALE**2
            return (whole - rows).nan_to_num(0.0, 0.0, 0.0)

        probes = prior.noise(min(rank + 8, energy.size, _MOST_RANK)) / math.sqrt(energy.size)
        basis = torch.linalg.qr(added(probes).T).Q
        inner = added(basis.T) @ basis
        values, vectors = torch.linalg.eigh((inner + inner.T) / 2)
        stretch = (1 + values).abs().clamp(min=0.1).rsqrt()
        kept = (stretch - 1).abs() > 1e-3
        whitening = Whitening(near.centre, prior.scale, basis @ vectors[:, kept], stretch[kept])
    return Mode(whitening.at(found.points[0]), float(found.values), bool(found.arrived))


def _curvature_along(energy: Energy, whitening: Whitening, directions: Tensor) -> Tensor:
    """The Hessian times each direction, in white coordinates, by central differences."""
    values, gradients = energy(whitening.points(_DIFFERENCE * torch.cat([directions, -directions])))
    up, down = whitening.slopes(gradients).masked_fill(values.isinf()[:, None], torch.nan).chunk(2)
    return (up - down) / (2 * _DIFFERENCE)


def _descend(
    energy: Energy, whitening: Whitening, starts: Tensor, evaluations: int, tolerance: float
) -> Descent:
    def in_white(z: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = energy(starts + whitening.moves(z))
        return values, whitening.slopes(gradients)

    found = descend(in_white, torch.zeros_like(starts), evaluations, tolerance)
    return found._replace(points=starts + whitening.moves(found.points))
