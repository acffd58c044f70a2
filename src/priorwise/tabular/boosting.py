"""Gradient boosting of oblivious trees, which grows one tree for every member at a time.

Each tree sees a random sample of the rows and inputs, and a random coarse grid of thresholds. That
is quick, and makes the members differ, so that their average is smooth.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from priorwise.tabular.features import Features
from priorwise.tabular.level_means import LevelMeans
from priorwise.tabular.responses import constant_outputs, expected
from priorwise.tabular.trees import FEW_LEVELS, Trees, plain_inputs

_BINS, _SHIFT = 32, 3  # a tree's bins each join 2**_SHIFT of the fine ones
_LAST_FINE_BIN = (_BINS - 1) << _SHIFT
_RATE, _RATE_ROWS = 0.1, 3_000  # with more rows, the rate grows as their root
_SAMPLED_ROWS, _SAMPLED_SHARE = 4_096, 0.7
_PRIOR_ROWS = 1.0  # that pull a leaf towards 0
_DEEPEST = 7
_MOST_MEANS = 4  # classes whose share at each level is an input


class Boosting:
    """The trees so far, and the members' `outputs` on the training rows, as (output, member, row).

    Args:
        x: the rows, from `Features.matrix`, in a random order.
        responses: as (output, row).
        weights: how much each member learns from each row.
        residuals: for the places of numbers that also act as categories, the responses whose means
            to take, as (output, member, row).
    """

    def __init__(
        self,
        features: Features,
        x: Tensor,
        responses: Tensor,
        weights: Tensor,
        residuals: dict[int, Tensor],
        seed: int,
    ) -> None:
        self._features, self._responses, self._weights = features, responses[:, None], weights
        self._generator = torch.Generator().manual_seed(seed)
        self._depth = int(np.clip(round(math.log2(len(x) / 32)), 5, _DEEPEST))
        self._rate = _RATE * math.sqrt(max(1, len(x) / _RATE_ROWS))
        self._means: list[LevelMeans] = []
        inputs = itertools.chain(plain_inputs(features, x), self._level_means(x, residuals))
        bins, edges = zip(*map(_binned, inputs), strict=True)
        self._bins = torch.stack([each.expand_as(weights) for each in bins])
        self._edges = torch.stack(edges)
        self._start = constant_outputs(responses, weights)[..., None]
        self.outputs = self._start.repeat(1, 1, len(x))
        self._grown: list[tuple[Tensor, Tensor, Tensor]] = []
        self._cumulative = torch.ones(_BINS, _BINS, dtype=torch.float32).triu()

    def _level_means(self, x: Tensor, residuals: dict[int, Tensor]) -> Iterator[Tensor]:
        """Learns the target statistics, and yields each as (member, row)."""
        features, outputs = self._features, len(self._responses)
        commonest = self._responses.sum((1, 2)).argsort(descending=True, stable=True)
        commonest = commonest[: _MOST_MEANS if outputs > 2 else 1]
        categories = enumerate(features.categories, len(features.numbers) + features.flags)
        many = [place for place, each in categories if len(each.codes) > 2 or each.had_rare]
        for place, responses in (dict.fromkeys(many, self._responses) | residuals).items():
            found = LevelMeans.learn(x, place, responses[commonest], self._weights, self._generator)
            means, at_rows = found
            if place in residuals or len(means.values) <= FEW_LEVELS:  # the count adds nothing
                means = LevelMeans(place, means.values, means.table[..., :-1].contiguous())
                at_rows = at_rows[:-1]
            self._means.append(means)
            yield from at_rows

    def trees(self) -> Trees:
        """Each member's trees so far."""
        inputs, cuts, leaves = (torch.stack(each, 2) for each in zip(*self._grown, strict=True))
        leaves[:, :, 0] += self._start
        leaves = leaves.permute(1, 2, 3, 0).contiguous()
        return Trees(self._features, self._means, inputs, self._edges[inputs, cuts.long()], leaves)

    def grow(self) -> None:
        """Adds a tree to each member, whose leaves take a Newton step."""
        mean, classes = expected(self.outputs), len(self.outputs)
        descent, curvature = (self._responses - mean) * self._weights, self._weights[None]
        terms = along = torch.complex(descent, curvature.expand_as(descent))  # to sum both at once
        if classes > 1:
            terms.imag.mul_(mean * (1 - mean) * (classes / (classes - 1)))
            along = self._along_a_contrast(descent, mean)
        inputs, cuts, leaf = self._questions(along[0])
        leaf = leaf.expand_as(terms)
        sums = terms.new_zeros(*terms.shape[:2], 2**self._depth).scatter_add_(2, leaf, terms)
        values = self._rate * sums.real / (sums.imag + _PRIOR_ROWS)
        self.outputs += values.gather(2, leaf)
        self._grown.append((inputs, cuts, values))

    def _along_a_contrast(self, descent: Tensor, mean: Tensor) -> Tensor:
        """The terms along a random direction among the classes, whose number then costs nothing."""
        way = torch.randn(*mean.shape[:2], 1, generator=self._generator, dtype=torch.float32)
        way = torch.nn.functional.normalize(way - way.mean(0), dim=0)
        variance = (mean * way.square()).sum(0) - (mean * way).sum(0).square()
        return torch.complex((descent * way).sum(0), variance * self._weights)[None]

    def _questions(self, terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each member's inputs and last fine bins on the left, by depth, and each row's leaf."""
        (width, members, rows), random = self._bins.shape, self._generator
        first = int(torch.randint(max(rows - _SAMPLED_ROWS, 0) + 1, (), generator=random))
        span = slice(first, first + _SAMPLED_ROWS)
        terms = terms[:, span]
        if (share := _SAMPLED_SHARE * rows / terms.shape[1]) < 1:
            terms = terms * (torch.rand(terms.shape, dtype=torch.float32, generator=random) < share)
        tried = torch.randperm(width, generator=random)[: max(4, round(2 * math.sqrt(width)))]
        offsets = torch.randint(2**_SHIFT, tried.shape, dtype=torch.uint8, generator=random)
        cell = ((self._bins[tried, :, span] + offsets[:, None, None]) >> _SHIFT).long()
        terms, each_member = terms.expand_as(cell), torch.arange(members)
        leaf, inputs, cuts = np.zeros((members, rows), np.uint8), [], []
        for depth in range(self._depth):
            sums = terms.new_zeros(len(tried), members, _BINS << depth)
            gains = self._gains(sums.scatter_add_(2, cell, terms))
            best = gains.transpose(0, 1).flatten(1).argmax(1)
            which, last = best // _BINS, best % _BINS
            inputs.append(tried[which])
            cuts.append((((last + 1) << _SHIFT) - 1 - offsets[which]).byte())
            # NumPy compares bytes several times as fast as torch does.
            is_right = self._bins[inputs[-1], each_member].numpy() > cuts[-1].numpy()[:, None]
            leaf += leaf + is_right
            if depth < self._depth - 1:  # the order of the leaves is nothing to the gains
                cell.add_(torch.from_numpy(is_right[:, span]).long(), alpha=_BINS << depth)
        return torch.stack(inputs, 1), torch.stack(cuts, 1), torch.from_numpy(leaf).long()

    def _gains(self, sums: Tensor) -> Tensor:
        """The fall in the loss from splitting every leaf after a bin, as (input, member, bin)."""
        left = torch.stack([sums.real, sums.imag]).unflatten(3, (-1, _BINS)) @ self._cumulative
        right = left[..., -1:] - left
        gains = [side[0].square_().div_(side[1].add_(_PRIOR_ROWS)) for side in (left, right)]
        return gains[0].add_(gains[1]).sum(2)


def _binned(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's fine bin, and for each bin a threshold that parts it from the next.

    The bins have about equal numbers of rows, once each very common value has one to itself.
    """
    distinct, place, counts = np.unique(values.numpy(), return_inverse=True, return_counts=True)
    counts = counts.clip(max=max(1, values.numel() // _LAST_FINE_BIN))
    below = counts.cumsum() - counts
    bins = (below * _LAST_FINE_BIN // max(below[-1], 1)).astype(np.uint8)
    middles = distinct[:-1] + np.diff(distinct) / 2
    middles = np.append(
        np.where(middles < distinct[1:], middles, distinct[:-1]), np.float32(np.inf)
    )
    edges = middles[np.searchsorted(bins, np.arange(_BINS << _SHIFT), side="right") - 1]
    return torch.from_numpy(bins[place].reshape(values.shape)), torch.from_numpy(edges)
