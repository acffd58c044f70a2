"""The rows that a curvature is measured on, and the root of the loss's curvature at each."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from priorwise.curvature.jacobians import Jacobians, RowGradients, each_output
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.objective.losses import Loss

BATCH_SIZE = 1024


def weighted_sample(
    source: DataSource,
    most: int,
    member: int = 0,
    gather: Callable[[Any], list[Any]] | None = None,
) -> list[Batch]:
    """At most so many random rows, weighted so that a sum over them estimates the sum over all.

    They come from the whole of a pass, since a loader may be sorted. Where each process reads a
    shard, `gather` lists a value from each.
    """
    total, seen, kept = source.rows, 0, list[Batch]()
    generator = torch.Generator().manual_seed(0)
    for batch in source.batches(BATCH_SIZE):
        seen += source.rows_of_all_processes(batch)
        weight = source.like.new_ones(batch.rows) if batch.weight is None else batch.weight
        batch = batch._replace(weight=weight[:, member] if weight.ndim == 2 else weight)
        if most >= total:
            kept.append(batch.map(Tensor.clone))  # a loader may refill one buffer
            continue
        luck = float(torch.rand((), generator=generator, device="cpu")) if kept else 0.0
        if batch.ragged_rows:
            kept += [batch] * (luck < most / total)
        elif count := math.ceil(batch.rows * most / total - luck):
            chosen = torch.randperm(batch.rows, generator=generator, device="cpu")[:count].to(
                source.like.device
            )
            kept.append(batch.map(operator.itemgetter(chosen)))
    if gather is not None:
        shards = gather(kept)
        kept = [b.map(lambda t: t.to(source.like.device)) for shard in shards for b in shard]
    gain = total / (sum(batch.rows for batch in kept) if most < total else seen)
    return [batch._replace(weight=gain * cast(Tensor, batch.weight)) for batch in kept]


@dataclass(frozen=True)
class GaussNewton:
    """The generalised Gauss-Newton matrix of a loss on some weighted `batches`, over `factor`.

    It is the sum of the outer products of the gradients that `roots` yields.
    """

    jacobians: Jacobians
    loss: Loss
    learned: Mapping[str, Tensor]
    batches: list[Batch]
    factor: float = 1.0

    def roots(self, probes: int | None = None, dense: bool = True) -> Iterator[RowGradients]:
        """The gradients, in chunks of rows, along each column of the root of the loss's curvature.

        With fewer `probes` than outputs, random sums of the columns stand in, without bias.
        """
        generator = torch.Generator().manual_seed(0)
        count = min(probes or self.jacobians.outputs, self.jacobians.outputs)

        def directions(batch: Batch, output: Tensor) -> Tensor:
            # A language model may return its positions as rows.
            by_row = output.reshape(batch.rows, -1)
            if probes is None or probes >= by_row.shape[1]:
                vectors = each_output(by_row)
            else:
                signs = torch.empty(probes, *by_row.shape, device="cpu").bernoulli_(
                    0.5, generator=generator
                )
                vectors = (2 * signs.to(output) - 1) / probes**0.5
            shaped = vectors.reshape(len(vectors), *output.shape)
            roots = self.loss.curvature_root(output, batch.target, shaped, **self.learned)
            weight = output.new_ones(batch.rows) if batch.weight is None else batch.weight
            gains = (weight / self.factor).sqrt()[:, None]
            return (roots.reshape(vectors.shape) * gains).detach().reshape(shaped.shape)

        for batch in self.batches:
            for chunk in self.jacobians.chunks(batch, count, dense):
                yield self.jacobians.gradients(chunk, functools.partial(directions, chunk))
