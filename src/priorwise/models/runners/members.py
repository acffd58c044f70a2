"""Runs one module at several sets of weights: in a loop, or all at once."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.models.precision import Precision
from priorwise.models.replica import forward, replicate, unwrap
from priorwise.models.runners.by_hand import ByHand
from priorwise.models.runners.chain import Chain, chain_of
from priorwise.models.runners.dense import DenseStack, DenseStacks, Fronted
from priorwise.models.runners.image_layout import channels_last, suits_channels_last
from priorwise.models.runners.quick_layers import use_fast_layers
from priorwise.models.runners.row_loss import OutputFn, RowLoss, Slopes

_LARGEST_BATCHED_WORK = 2**21  # weights times examples; above it, a CPU gains nothing from vmap
_CHUNK_WORK = {True: 2**25, False: 2**32}  # bounds the activations held, on a CPU and elsewhere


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
        self._model, self._weights, self._gradients = model, weights, gradients or {}
        self._precision = Precision.of(model, autocast)
        self._rows = len(next(iter(weights.values())))
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        self._others = [name for name in weights if name not in own]
        self._replicas: dict[int, tuple[nn.Module, dict[str, Tensor]]] = {}
        self._rounded: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._chunks: list[dict[str, Tensor]] = []
        self._slots: dict[str, str] = {}
        self._quick = self._channels_last = False
        self._stacks: list[ByHand] = []

    @property
    def batched(self) -> bool:
        return bool(self._chunks)

    @property
    def by_hand(self) -> bool:
        return bool(self._stacks)

    def replica(self, row: int) -> nn.Module:
        return self._row(0 if self.batched else row)[0]

    def _row(self, row: int) -> tuple[nn.Module, dict[str, Tensor]]:
        if row not in self._replicas:
            weights = _at(self._weights, row)
            replica = replicate(self._model, weights)
            own = dict(replica.named_parameters())
            others: dict[str, Tensor] = {n: nn.Parameter(weights[n]) for n in self._others}
            rounded = [n for n, w in weights.items() if n in own and own[n].dtype != w.dtype]
            self._rounded[row] = [(own[name].data, weights[name]) for name in rounded]
            for name, gradient in _at(self._gradients, row).items():
                if name in rounded:
                    own[name].register_post_accumulate_grad_hook(_moving_to(gradient))
                else:
                    (own[name] if name in own else others[name]).grad = gradient
            if self._quick:
                use_fast_layers(replica)
            self._replicas[row] = replica, others
        return self._replicas[row]

    def run(self, batch: Batch, finish: OutputFn) -> Iterator[Tensor]:
        """`finish` of each row's output: one at a time, or in stacked chunks when batched."""
        if self._stacks and not torch.is_grad_enabled():
            yield from (stack.run(batch, finish) for stack in self._stacks)
        elif self.batched:
            for chunk in self._chunks:
                own = batch if chunk is self._chunks[-1] else batch.map(Tensor.clone)
                yield self._run_chunk(chunk, own, finish)
        else:
            for row in range(self._rows):
                # A model may work in place on its input, so the last row alone gets the original.
                own = batch if row == self._rows - 1 else batch.map(Tensor.clone)
                yield self._run_row(row, own, finish)

    def stack(self, batch: Batch, finish: OutputFn) -> Tensor:
        results = list(self.run(batch, finish))
        return torch.cat(results) if self.batched else torch.stack(results)

    def backward(
        self, batch: Batch, loss: Callable[..., Tensor], slopes: Slopes | None = None
    ) -> Tensor:
        """Adds each row's gradient of its summed `loss(output, target, others)`, and returns those.

        With a column of `batch.weight` for each member, a member's rows are consecutive.
        `slopes` gives the same loss with its derivatives, which spares a dense stack autograd.
        """
        weight, row_loss = batch.weight, RowLoss(loss, batch, summed=False)
        if weight is not None and weight.ndim == 2:
            weight = weight.T.repeat_interleave(self._rows // weight.shape[1], 0)
        elif weight is not None:
            weight = weight.expand(self._rows, -1)
        if self._stacks:
            sums = [stack.backward(batch, weight, row_loss, slopes) for stack in self._stacks]
        else:
            sums, done = [], 0
            for losses in self.run(batch, row_loss):
                rows = slice(done, done + len(losses)) if self.batched else done
                done += len(losses) if self.batched else 1
                own = (losses if weight is None else losses * weight[rows]).sum(-1)
                (own.sum() if own.ndim else own).backward()
                sums.append(own.detach())
        return sums[0].view(-1) if len(sums) == 1 else torch.hstack(sums)

    def _run_row(self, row: int, batch: Batch, finish: OutputFn) -> Tensor:
        replica, others = self._row(row)
        for rounded, weight in self._rounded[row]:
            rounded.copy_(weight)
        if not self._channels_last:
            return finish(forward(replica, batch, self._precision), others)
        output = forward(replica, channels_last(batch), self._precision)
        return finish(output.contiguous(), others)  # a loss may take a view of it

    def _run_chunk(self, chunk: dict[str, Tensor], batch: Batch, finish: OutputFn) -> Tensor:
        replica, others = self._row(0)

        def one(weights: dict[str, Tensor]) -> Tensor:
            # Each slot is named here, since torch's own tying corrupts a shared submodule.
            slots = {slot: weights[name] for slot, name in self._slots.items()}
            output = torch.func.functional_call(
                replica, slots, batch.args, batch.kwargs, tie_weights=False
            )
            return finish(unwrap(output, batch), {name: weights[name] for name in others})

        return torch.vmap(one, randomness="different")(chunk)

    def batch_if_faster(self, batch: Batch, finish: OutputFn) -> None:
        """Leaves the plain loop for a faster way, where there is one that a trial agrees with."""
        if not self._precision.is_plain:
            return
        like = next(iter(self._weights.values()))
        work = batch.rows * sum(tensor[0].numel() for tensor in self._weights.values())
        chain = None if batch.kwargs else chain_of(self._model, self._weights, batch.args)
        # Members that run together share a front's work.
        most = _CHUNK_WORK[True] if isinstance(self._model, Fronted) else _LARGEST_BATCHED_WORK
        if self._rows > (1 if chain else 2) and not (like.is_cpu and work > most):
            size = max(2, _CHUNK_WORK[like.is_cpu] // work)
            spans = [slice(start, start + size) for start in range(0, self._rows, size)]
            self._stacks = [self._dense(DenseStacks, chain, span) for span in spans if chain]
            self._vectorise(spans, batch, finish)
        if not self.batched:
            rows = range(self._rows)
            self._stacks = [self._dense(DenseStack, chain, row) for row in rows if chain]
            self._quick = like.is_cpu
            self._channels_last = like.is_cpu and suits_channels_last(
                self._model, _at(self._weights, 0), batch
            )
            self._replicas.clear()

    def _dense(self, kind: type[DenseStack], chain: Chain, rows: int | slice) -> ByHand:
        weights, gradients = _at(self._weights, rows), _at(self._gradients, rows)
        others = {name: weights[name] for name in self._others}
        pulls = {name: gradients[name] for name in self._others if gradients}
        stack = (
            self._model.stack(kind, weights, gradients)
            if isinstance(self._model, Fronted)
            else kind(chain.layers, weights, gradients)
        )
        return ByHand(stack, chain, rows, others, pulls)

    def _vectorise(self, spans: list[slice], batch: Batch, finish: OutputFn) -> None:
        replica = self.replica(0)
        names = {id(p): name for name, p in replica.named_parameters() if name in self._weights}
        self._slots = {
            slot: names[id(parameter)]
            for prefix, module in replica.named_modules()
            for slot, parameter in module.named_parameters(prefix, False, remove_duplicate=False)
            if id(parameter) in names
        }
        self._chunks = [
            {n: nn.Parameter(t) for n, t in _at(self._weights, span).items()} for span in spans
        ]
        if not self._trial_passes(batch, finish):
            self._chunks = []
        for span, chunk in zip(spans, self._chunks, strict=False):
            for name, gradient in _at(self._gradients, span).items():
                # As .grad, a buffer with gaps between its rows would draw a warning.
                chunk[name].grad = None
                chunk[name].register_post_accumulate_grad_hook(_moving_to(gradient))
        self._replicas.clear()  # the trial may have moved their buffers

    def _trial_passes(self, batch: Batch, finish: OutputFn) -> bool:
        replica = self.replica(0)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # vmap warns where it falls back to a slow loop
                if self._stacks:
                    result = self._stacks[0].trial(batch, finish)
                else:
                    result = self._run_chunk(self._chunks[0], batch.map(Tensor.clone), finish)
                    if self._gradients:
                        result.sum().backward()
                    if replica.training:  # without dropout, the two must agree
                        replica.eval()
                        result = self._run_chunk(self._chunks[0], batch.map(Tensor.clone), finish)
                looped = self._run_row(0, batch.map(Tensor.clone), finish)
                slack = 1e-3 if looped.is_cpu else 1e-2  # a GPU's convolutions round to TF32
                return torch.allclose(result[0], looped, rtol=slack, atol=slack / 10)
        except Exception:  # whatever vmap cannot do, the loop can
            return False


def _at(tensors: Mapping[str, Tensor], rows: int | slice) -> dict[str, Tensor]:
    return {name: tensor[rows] for name, tensor in tensors.items()}


def _moving_to(buffer: Tensor) -> Callable[[Any], None]:
    def move(parameter: Any) -> None:
        buffer.add_(parameter.grad)
        parameter.grad = None

    return move
