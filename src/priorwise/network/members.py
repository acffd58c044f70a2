"""Runs one module at several sets of weights: in a loop, or all at once."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.network.batches import Batch
from priorwise.network.dense import DenseStack
from priorwise.network.precision import Precision
from priorwise.network.replica import forward, replicate, unwrap

# Given the model's output and the weights that are not the model's, such as a loss's noise.
Finish = Callable[[Any, dict[str, Tensor]], Tensor]

_LARGEST_BATCHED_WORK = 2**21  # weights times examples; above it, a CPU gains nothing from vmap
_CHUNK_WORK = {True: 2**25, False: 2**32}  # bounds the activations held, on a CPU and elsewhere


class RowLoss:
    """A `Finish` that sums a loss over the batch's rows, by their weights.

    Unless `summed`, it gives each row's own loss, unweighted, along a last axis.
    """

    def __init__(self, loss: Callable[..., Tensor], batch: Batch, summed: bool = True) -> None:
        self._loss, self._batch, self._sums = loss, batch, summed

    def __call__(self, output: Any, others: Mapping[str, Tensor]) -> Tensor:
        return self._summed(self._loss(output, self._batch.target, others))

    def of_all(self, outputs: Tensor) -> Tensor:
        """For stacked outputs at once, with the members posing as more rows."""
        targets = self._batch.target.expand(len(outputs), *self._batch.target.shape)
        losses = self._loss(outputs.flatten(0, 1), targets.flatten(0, 1), {})
        return self._summed(losses.view(len(outputs), -1))

    def _summed(self, losses: Tensor) -> Tensor:
        if not self._sums:
            return losses
        weight = self._batch.weight
        return losses.sum(-1) if weight is None else losses @ weight


class Members:
    """`model` at each row of `weights`, whose tensors have one leading axis more than usual.

    The tensors are read in place at each run. Given `gradients`, backward adds into them.
    They are float32 even for a bfloat16 model, which then runs on rounded copies.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor] | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        self._precision = Precision.of(model, autocast)
        self._rounded: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._model, self._weights, self._gradients = model, weights, gradients
        self._rows = len(next(iter(weights.values())))
        self._replicas: dict[int, tuple[nn.Module, dict[str, Tensor]]] = {}
        self._chunks: list[dict[str, Tensor]] = []
        self._slots: dict[str, str] = {}
        self._dense: DenseStack | None = None

    @property
    def batched(self) -> bool:
        return bool(self._chunks)

    def replica(self, row: int) -> nn.Module:
        return self._row(0 if self.batched else row)[0]

    def python_state(self) -> list:
        """The plain attributes of the copies' layers, such as a counter in `forward`."""
        layers = (layer for replica, _ in self._replicas.values() for layer in replica.modules())
        return [
            v for layer in layers for v in vars(layer).values() if isinstance(v, int | float | str)
        ]

    def _row(self, row: int) -> tuple[nn.Module, dict[str, Tensor]]:
        if row not in self._replicas:
            weights = {name: tensor[row] for name, tensor in self._weights.items()}
            replica = replicate(self._model, weights)
            own = dict(replica.named_parameters())
            known = own.keys() | dict(replica.named_buffers())
            others = {name: nn.Parameter(w) for name, w in weights.items() if name not in known}
            rounded = [n for n, w in weights.items() if n in own and own[n].dtype != w.dtype]
            self._rounded[row] = [(own[name].data, weights[name]) for name in rounded]
            for name, gradient in (self._gradients or {}).items():
                if name in rounded:
                    own[name].register_post_accumulate_grad_hook(_moving_to(gradient[row]))
                else:
                    (own | others)[name].grad = gradient[row]
            self._replicas[row] = replica, dict(others)
        return self._replicas[row]

    def run(self, batch: Batch, finish: Finish) -> Iterator[Tensor]:
        """`finish` of each row's output: one at a time, or in stacked chunks when batched."""
        if self.batched:
            for chunk in self._chunks:
                own = batch if chunk is self._chunks[-1] else batch.map(Tensor.clone)
                yield self._run_chunk(chunk, own, finish)
            return
        for row in range(self._rows):
            # A model may work in place on its input, so the last row alone gets the original.
            own = batch if row == self._rows - 1 else batch.map(Tensor.clone)
            replica, others = self._row(row)
            for rounded, weight in self._rounded[row]:
                rounded.copy_(weight)
            yield finish(forward(replica, own, self._precision), others)

    def backward(self, batch: Batch, loss: Callable[..., Tensor]) -> Tensor:
        """Adds each row's gradient of its summed `loss(output, target, others)`, and returns those.

        With a column of `batch.weight` for each member, a member's rows are consecutive.
        """
        weight, sums, done = batch.weight, [], 0
        by_member = weight is not None and weight.ndim == 2
        if weight is not None and by_member:
            weight = weight.T.repeat_interleave(self._rows // weight.shape[1], 0)
        for losses in self.run(batch, RowLoss(loss, batch, summed=not by_member)):
            if weight is not None and by_member:
                losses = losses.view(-1, batch.rows)
                losses = (losses * weight[done : done + len(losses)]).sum(1)
                done += len(losses)
            (losses.sum() if losses.ndim else losses).backward()
            sums.append(losses.detach())
        return sums[0].view(-1) if len(sums) == 1 else torch.hstack(sums)

    def stack(self, batch: Batch, finish: Finish) -> Tensor:
        results = list(self.run(batch, finish))
        return torch.cat(results) if self.batched else torch.stack(results)

    def _run_chunk(self, chunk: dict[str, Tensor], batch: Batch, finish: Finish) -> Tensor:
        replica, others = self._row(0)
        if self._dense is not None:
            outputs = self._dense(chunk, *batch.args)
            if not others and isinstance(finish, RowLoss):
                return finish.of_all(outputs)
            own = {name: chunk[name] for name in others}
            return torch.vmap(finish, randomness="different")(outputs, own)

        def one(weights: dict[str, Tensor]) -> Tensor:
            # Each slot is named here, since torch's own tying corrupts a shared submodule.
            slots = {slot: weights[name] for slot, name in self._slots.items()}
            output = torch.func.functional_call(
                replica, slots, batch.args, batch.kwargs, tie_weights=False
            )
            return finish(unwrap(output, batch), {name: weights[name] for name in others})

        return torch.vmap(one, randomness="different")(chunk)

    def batch_if_faster(self, batch: Batch, finish: Finish) -> None:
        """Switches to one vectorised pass, where that pays and a trial agrees with the loop."""
        like = next(iter(self._weights.values()))
        work = batch.rows * sum(tensor[0].numel() for tensor in self._weights.values())
        large = like.is_cpu and work > _LARGEST_BATCHED_WORK
        if self._rows <= 2 or large or not self._precision.is_plain:
            return
        replica = self.replica(0)
        names = {id(p): name for name, p in replica.named_parameters() if name in self._weights}
        self._slots = {
            slot: names[id(parameter)]
            for prefix, module in replica.named_modules()
            for slot, parameter in module.named_parameters(prefix, False, remove_duplicate=False)
            if id(parameter) in names
        }
        dense = DenseStack(replica)
        self._dense = dense if dense.suits(self._weights, batch.args) else None
        size = max(2, _CHUNK_WORK[like.is_cpu] // work)
        spans = [slice(start, start + size) for start in range(0, self._rows, size)]
        self._chunks = [
            {n: nn.Parameter(t[span]) for n, t in self._weights.items()} for span in spans
        ]
        if not self._trial_passes(batch, finish):
            self._chunks = []
        for span, chunk in zip(spans, self._chunks, strict=False):
            for name, gradient in (self._gradients or {}).items():
                # As .grad, a buffer with gaps between its rows would draw a warning.
                chunk[name].grad = None
                chunk[name].register_post_accumulate_grad_hook(_moving_to(gradient[span]))
        self._replicas.clear()  # the trial may have moved their buffers

    def _trial_passes(self, batch: Batch, finish: Finish) -> bool:
        replica, others = self._row(0)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # vmap warns where it falls back to a slow loop
                result = self._run_chunk(self._chunks[0], batch.map(Tensor.clone), finish)
                if self._gradients:
                    result.sum().backward()
                if replica.training:  # without dropout, the two must agree
                    replica.eval()
                    result = self._run_chunk(self._chunks[0], batch.map(Tensor.clone), finish)
                own = batch.map(Tensor.clone)
                looped = finish(unwrap(replica(*own.args, **own.kwargs), own), others)
                return torch.allclose(result[0], looped, rtol=1e-3, atol=1e-4)
        except Exception:  # whatever vmap cannot do, the loop can
            return False


def _moving_to(buffer: Tensor) -> Callable[[Any], None]:
    def move(parameter: Any) -> None:
        buffer.add_(parameter.grad)
        parameter.grad = None

    return move
