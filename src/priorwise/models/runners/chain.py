"""A multilayer perceptron's forward and backward pass, written once for torch and for the JIT.

For small networks, the overheads of autograd would be most of the step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from priorwise.formulas import Operations
from priorwise.formulas.matrices import Matrices, Matrix, multiplied
from priorwise.models.runners.base import ValueAndGrad, Weights


class Linear(NamedTuple):
    """A linear layer, by its parameters' names.

    Its weights are multiplied by `gain`, and those of each input by its entry in `gates`.
    """

    weight: str
    bias: str | None
    gain: float = 1.0
    gates: str | None = None


class MLP(ABC):
    """What the fast path needs to know of a model: its chain of linear layers and activations.

    `mlp.as_mlp` works that out for ordinary modules. A module that does more, such as preparing
    its inputs, can take the fast path by deriving from this class too.
    """

    head: nn.Module | None = None  # a last layer without weights, which autograd differentiates
    squeezes = False  # whether a single output then loses its axis

    @abstractmethod
    def chain(self) -> Sequence[Linear | nn.Module]:
        """The layers in order."""

    def prepare(self, x: Tensor) -> Tensor:
        """The first layer's input as (row, feature), from each row alone and with no weights."""
        return x.flatten(1)


class DenseOperations(Matrices):
    """A back end that also has activations."""

    @abstractmethod
    def activate(
        self, layer: nn.Module, x: Matrix, is_spare: bool
    ) -> tuple[Matrix, Callable[[Matrix], Matrix]]:
        """The layer's output, and its backward pass. If `x` is spare, it may be overwritten."""


class ChainPass:
    """A chain at the back end's present samples of these weights. Batches are (feature, row)."""

    def __init__(
        self,
        mlp: MLP,
        ops: DenseOperations,
        weights: Weights,
        gradients: Weights | None = None,
        loss_names: Sequence[str] = (),
    ) -> None:
        self._layers, self.ops, self._loss_names = mlp.chain(), ops, loss_names
        linear = [layer for layer in self._layers if isinstance(layer, Linear)]
        self._first_linear = self._layers.index(linear[0])

        def as_matrices(tensors: Weights) -> dict[str | None, Matrix]:
            shaped = {name: each.view(len(each), -1, 1) for name, each in tensors.items()}
            for layer in linear if tensors else ():
                shaped[layer.weight] = tensors[layer.weight]
                shaped |= {layer.gates: tensors[layer.gates][:, None]} if layer.gates else {}
            return {name: ops.of_samples(each) for name, each in shaped.items()}

        self._weights, self._gradients = as_matrices(weights), as_matrices(gradients or {})

    def forward(self, x: Matrix) -> tuple[Matrix, list[Any]]:
        """The output, and what `backward` needs. It does not change `x`."""
        kept: list[Any] = []
        is_spare = False
        for layer in self._layers:
            if isinstance(layer, Linear):
                weight = self._weights[layer.weight]
                if _is_scaled(layer):
                    (weight,) = self.ops.map(_scaled, weight, *self._scales(layer))
                kept.append((x, weight))
                x = self.ops.product(weight, x, self._weights.get(layer.bias))
            else:
                x, backward = self.ops.activate(layer, x, is_spare)
                kept.append(backward)
            is_spare = isinstance(layer, Linear)
        return x, kept

    def backward(self, grad: Matrix, kept: Sequence[Any]) -> None:
        """Adds to the weights' gradients, given the gradient in the output."""
        for index in range(len(self._layers) - 1, self._first_linear - 1, -1):
            layer = self._layers[index]
            if not isinstance(layer, Linear):
                grad = kept[index](grad)
                continue
            x, weight = kept[index]
            self._add_gradients(layer, grad, x)
            if index > self._first_linear:
                grad = self.ops.product(weight.mT, grad)

    def add_loss_gradients(
        self, x: Matrix, target: Matrix, weight: Matrix | None, value_and_grad: ValueAndGrad
    ) -> Matrix:
        """Both passes, for a loss that differentiates itself. Returns its weighted terms."""
        ops, (output, kept) = self.ops, self.forward(x)
        loss_params = {name: self._weights[name] for name in self._loss_names}
        terms, grad, grads = value_and_grad(ops, output, target, loss_params)

        def weighted(matrix: Matrix) -> Matrix:
            return matrix if weight is None else ops.map(multiplied, matrix, weight)[0]

        self.backward(weighted(grad), kept)
        for name in self._loss_names:
            ops.add_row_sums(self._gradients[name], weighted(grads[name]))
        return weighted(terms)

    def _add_gradients(self, layer: Linear, grad: Matrix, x: Matrix) -> None:
        ops, gradients = self.ops, self._gradients
        if layer.bias:
            ops.add_row_sums(gradients[layer.bias], grad)
        if not _is_scaled(layer):
            ops.add_product(gradients[layer.weight], grad, x.mT)
            return
        given = ops.product(grad, x.mT), self._weights[layer.weight], *self._scales(layer)
        in_weight, in_gates = ops.map(_scaled_gradients, *given)
        ops.add(gradients[layer.weight], in_weight)
        if layer.gates:
            ops.add(gradients[layer.gates], ops.column_sums(in_gates))

    def _scales(self, layer: Linear) -> tuple[Matrix, Matrix]:
        gates = self._weights[layer.gates] if layer.gates else self.ops.constant(1.0)
        return gates, self.ops.constant(layer.gain)


def _is_scaled(layer: Linear) -> bool:
    return layer.gain != 1 or layer.gates is not None


def _scaled(ops: Operations, weight: Any, gate: Any, gain: Any) -> tuple:
    return (weight * (gate * gain),)


def _scaled_gradients(ops: Operations, grad: Any, weight: Any, gate: Any, gain: Any) -> tuple:
    return grad * (gate * gain), grad * weight * gain
