"""Which layers a model's inputs reach first, and which make its output, found by watching a pass.

A *layer* is a call of a torch function that joins values which depend on the inputs with a matrix
of weights. So it needs no module, and neither names nor the order of attributes play any part.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from priorwise._util.compat import watching_operators
from priorwise._util.devices import as_float64, capable
from priorwise._util.runtime import uncompiled
from priorwise._util.trees import map_tensors, tensors_in
from priorwise.data.batches import Batch
from priorwise.data.containers import tensors_within
from priorwise.models.replica import allow_backward, call, replicate, reset_to_eval, trainable

_CASTS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.double, Tensor.bfloat16)


@dataclass(frozen=True, eq=False)
class Layer:
    """One call that joins activations with weights.

    Attributes:
        matrices: the names of the parameters among its weights, in the call's order. A weight that
            is computed, as under weight normalisation, has none.
        vectors: likewise, for the other parameters.
        axis: that of the features in its input and its result, counted from the end.
        input: its first activation.
        result: a copy of its first result.
        is_lookup: whether it reads only integers, as an embedding does.
    """

    matrices: tuple[str, ...]
    vectors: tuple[str, ...]
    axis: int
    input: Tensor
    result: Tensor
    is_lookup: bool


class Flow(TorchFunctionMode):
    """One pass of a copy of the model in eval mode, at its own weights but for those given.

    `replace` may give another result in place of a layer's, from its place in `layers`. With
    `batch_statistics`, batch norms work as they do in training.

    Attributes:
        layers: in the order of their calls.
        uses: how many calls each parameter took part in.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, Tensor] | None = None,
        replace: Callable[[int, Tensor], Tensor] | None = None,
        batch_statistics: bool = False,
    ) -> None:
        super().__init__()
        replica = replicate(model, {**trainable(model), **(weights or {})})
        self._model, self._replace = allow_backward(reset_to_eval(replica)), replace
        for module in replica.modules() if batch_statistics else ():
            module.training = module.training or getattr(module, "track_running_stats", False)
        self._buffers = set(map(id, replica.buffers()))
        self._names = {id(p): name for name, p in replica.named_parameters()}
        # Each activation, kept so that its id is not reused, and the last layers behind it.
        self._behind: dict[int, tuple[Tensor, frozenset[int]]] = {}
        self.layers: list[Layer] = []
        self.uses: Counter[str] = Counter()

    def run(self, batch: Batch) -> "Flow":
        """Sets `output`, and `last` to the places of the layers that no other layer follows."""
        batch = batch.map(Tensor.clone)
        self._begin(batch)
        with uncompiled(), self._watching():
            self.output = call(self._model, batch)
        self.last = sorted(self._layers_behind(tensors_in(self.output)))
        return self

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """TorchScript calls no Python, but in inference mode its operators come by whole."""
        if not any(isinstance(m, torch.jit.ScriptModule) for m in self._model.modules()):
            with self:
                yield
            return
        watcher = watching_operators(lambda f, *given: self.__torch_function__(f, (), *given))
        with torch.inference_mode(), torch.jit.optimized_execution(False), watcher:
            yield

    def _begin(self, batch: Batch) -> None:
        self._behind = {id(t): (t, frozenset()) for t in tensors_within((batch.args, batch.kwargs))}

    def _layers_behind(self, tensors: list[Tensor]) -> frozenset[int]:
        return frozenset().union(
            *(self._behind[id(t)][1] for t in tensors if id(t) in self._behind)
        )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        given = tensors_in([args, kwargs or {}])
        result = func(*args, **(kwargs or {}))
        made = tensors_in(result) or (given[:1] if func is Tensor.__setitem__ else [])
        if made:
            self.uses.update(self._names[id(t)] for t in given if id(t) in self._names)
        activations = [t for t in given if id(t) in self._behind]
        if not (made and activations):
            return result
        layer = self._layer(given, activations, made[0])
        self._observe(func, (args, kwargs or {}), made, layer)
        behind = self._layers_behind(activations)
        if layer:
            behind = frozenset([len(self.layers)])
            if self._replace:
                first, made[0] = made[0], self._replace(len(self.layers), made[0])
                result = map_tensors(lambda t: made[0] if t is first else t, result)
            self.layers.append(layer)
        self._behind |= {id(t): (t, behind) for t in made if id(t) not in self._names}
        return result

    def _layer(self, given: list[Tensor], activations: list[Tensor], made: Tensor) -> Layer | None:
        others = [t for t in given if id(t) not in self._behind]
        weights = [t for t in others if t.ndim > 1 and (t.requires_grad or id(t) in self._names)]
        if not weights or not made.is_floating_point() or made is weights[0]:
            return None
        named = [(self._names[id(t)], t.ndim) for t in others if id(t) in self._names]
        return Layer(
            matrices=tuple(name for name, axes in named if axes > 1),
            vectors=tuple(name for name, axes in named if axes <= 1),
            axis=max(1 - weights[0].ndim, -made.ndim),
            input=activations[0].detach(),
            result=made.detach().clone(),
            is_lookup=not any(t.is_floating_point() for t in activations),
        )

    def _observe(
        self, func: Callable[..., Any], arguments: Any, made: list[Tensor], layer: Layer | None
    ) -> None:
        """Called after each call that reads an activation."""


class InputFlow(Flow):
    """A pass that follows one input's entries, each marked with the number of its group, from 1.

    The marks pass through whatever only moves entries about, or pools those of one group.

    Attributes:
        readers: each layer that reads marked entries, with the marks of its input. 0 is no mark.
        added: the groups that are added to what layers have made, as by a residual connection.
        treated: those that the model treats in any other way: as a mask, an index or a time, or by
            scaling them itself. They mean something else in other units.
    """

    def __init__(self, model: nn.Module, key: int | str, groups: Tensor) -> None:
        super().__init__(model)
        self._key, self._groups = key, groups
        self._marks: dict[int, Tensor] = {}
        self.readers: list[tuple[Layer, Tensor]] = []
        self.added: set[int] = set()
        self.treated: set[int] = set()

    def _begin(self, batch: Batch) -> None:
        super()._begin(batch)
        for x in batch.inputs()[self._key]:
            groups = self._groups.to(capable(x.device), torch.float64)
            self._marks[id(x)] = groups.expand(x.shape).contiguous()

    def run(self, batch: Batch) -> "InputFlow":
        super().run(batch)
        self.added |= self._groups_in(tensors_in(self.output))
        return self

    def _groups_in(self, tensors: list[Tensor]) -> set[int]:
        marks = (self._marks[id(t)] for t in tensors if id(t) in self._marks)
        return {int(mark) for each in marks for mark in each.unique().tolist() if mark}

    def _observe(
        self, func: Callable[..., Any], arguments: Any, made: list[Tensor], layer: Layer | None
    ) -> None:
        given = tensors_in(arguments)
        marked = [t for t in given if id(t) in self._marks]
        if not marked:
            return
        if layer:
            self.readers += [(layer, self._marks[id(t)]) for t in marked]
        elif func in _CASTS and made[0].is_floating_point():
            if id(given[0]) in self._marks:
                self._marks[id(made[0])] = self._marks[id(given[0])]
        elif any(map(self._is_state, given)):  # a norm or a learned scale may start as the identity
            self.treated |= self._groups_in(marked)
        else:
            try:
                with torch.no_grad(), torch.random.fork_rng([]):
                    self._follow(func, arguments, made, marked)
            except (RuntimeError, TypeError, ValueError, IndexError):  # it needs its own values
                self.treated |= self._groups_in(marked)

    def _is_state(self, tensor: Tensor) -> bool:
        """Whether training may change it, though it does not depend on the inputs."""
        is_held = tensor.requires_grad or id(tensor) in self._buffers
        return is_held and tensor.is_floating_point() and id(tensor) not in self._behind

    def _follow(
        self, func: Callable[..., Any], arguments: Any, made: list[Tensor], marked: list[Tensor]
    ) -> None:
        """Repeats the call on other values, to see if it commutes with a change of units."""
        noise = {id(t): torch.randn_like(self._marks[id(t)]) for t in marked}

        def again(values: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
            def stand_in(t: Tensor) -> Tensor:
                if id(t) in noise:
                    return values(self._marks[id(t)], noise[id(t)]) * (self._marks[id(t)] > 0)
                if t.is_floating_point():
                    return as_float64(t).nan_to_num(0, 0, 0)
                return t.to(capable(t.device), copy=True)

            args, kwargs = map_tensors(stand_in, arguments)
            return [as_float64(t) for t in tensors_in(func(*args, **kwargs)) or [args[0]]]

        probes = (
            again(lambda marks, z: 0 * z),
            again(lambda marks, z: marks),
            again(lambda marks, z: marks**2),
            again(lambda marks, z: z),
            again(lambda marks, z: 2 * z + 1),
        )
        groups = self._groups_in(marked)
        has_weights = any(t.requires_grad and id(t) not in noise for t in tensors_in(arguments))
        for tensor, zero, marks, squares, z, moved in zip(made, *probes, strict=True):
            self._marks.pop(id(tensor), None)
            marks, squares = (marks - zero).round(), squares - zero
            if all(torch.equal(zero, each) for each in (z, moved)) and not marks.any():
                continue  # it took only the shape
            keeps_groups = tensor.is_floating_point() and _close(squares, marks**2)
            if keeps_groups and _close(moved, torch.where(marks > 0, 2 * z + 1, z)):
                self._marks[id(tensor)] = marks
            elif keeps_groups and has_weights and _close(moved - z, (z - zero + 1) * (marks > 0)):
                self.added |= groups
            else:
                self.treated |= groups


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-6, atol=1e-4)
