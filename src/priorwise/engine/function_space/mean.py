"""Finds the mean weights under a penalty on the function."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.devices import as_float64
from priorwise.curvature import Jacobians
from priorwise.curvature.rows import GaussNewton
from priorwise.data.batches import Batch
from priorwise.engine.function_space.context import Quadratic
from priorwise.engine.gradient_terms import GradientTerm
from priorwise.engine.objective import LOSS_PREFIX
from priorwise.engine.step import Step
from priorwise.models.inspection.info import ModelInfo
from priorwise.models.inspection.pretrained import is_freshly_initialised
from priorwise.models.linearised import call_with
from priorwise.models.precision import Precision
from priorwise.models.replica import allow_backward, call, replicate, reset_to_eval
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Dirac
from priorwise.objective.spectral import joined, pieces_of

_WORK, _MOST_STEPS, _FEWEST_STEPS = 2**35, 60, 8  # multiplications, and Gauss-Newton steps
_STARTING_DAMPING, _MOST_DAMPING = 1e4, 1e14  # in units of the weight prior's precision
_UPHILL = 1.0  # nats
_LEAST_GAIN, _PATIENCE = 0.2, 10  # nats, in so many steps


class Network:
    """The model in eval mode, as a differentiable function of its weights."""

    def __init__(self, step: Step) -> None:
        self._step, self._precision = step, Precision.of(step.model)
        self._module = allow_backward(reset_to_eval(replicate(step.model, {})))
        self._dtypes = {name: p.dtype for name, p in self._module.named_parameters()}
        self._has_buffers = any(True for _ in self._module.buffers())

    def buffers(self) -> dict[str, Tensor]:
        """Those of the copy that trains, such as a batch norm's statistics."""
        if not self._has_buffers:
            return {}
        own = dict(self._module.named_buffers())
        trained = self._step.runner.replica(0).named_buffers()
        return {name: buffer.detach().clone() for name, buffer in trained if name in own}

    def __call__(self, weights: Mapping[str, Tensor], batch: Batch) -> Tensor:
        given = {name: each.to(self._dtypes[name]) for name, each in weights.items()}
        model: Any = functools.partial(call_with, self._module, given | self.buffers())
        return call(model, batch.map(Tensor.clone), self._precision)


class QuadraticTerm(GradientTerm):
    """The gradient of the `pull`, times the factor. With `holds_noise`, the noise has none."""

    def __init__(self, step: Step, pull: Quadratic, holds_noise: bool) -> None:
        self._network, self.pull = Network(step), pull
        self._weight = step.job.objective.factor / step.job.schedule.budget.loss_scale
        names = [site.name for site in step.job.objective.sites]
        self._weights = {name: step.weights_by_name[name][0] for name in names}
        self._gradients = [step.gradients_by_name[name][0] for name in names]
        self._held = [step.gradients_by_name[LOSS_PREFIX + "log_noise"]] if holds_noise else []

    def add(self) -> None:
        leaves = {name: each.detach().requires_grad_() for name, each in self._weights.items()}
        with torch.enable_grad():
            cost = self.pull.cost(self._network(leaves, self.pull.batch))
        grads = torch.autograd.grad(cost, [*leaves.values()], materialize_grads=True)
        for gradient, grad in zip(self._gradients, grads, strict=True):
            gradient.add_(grad, alpha=self._weight)
        for gradient in self._held:
            gradient.zero_()


@torch.no_grad()
def spread_first_layer(info: ModelInfo, context: Batch) -> dict[str, Tensor]:
    """New biases for an untrained dense layer on the input: each unit bends at a context input.

    Torch's start has most of them bend near the origin, and training hardly moves a bend outward.
    """
    (x,), model = (*context.args, *context.kwargs.values()), replicate(info.model, {}).eval()
    biases: dict[str, Tensor] = {}

    def visit(name: str, layer: nn.Linear, args: tuple) -> None:
        is_first = args and args[0].shape == x.shape and torch.equal(args[0], x) and x.ndim == 2
        if is_first and name in info.weights and is_freshly_initialised(layer.weight):
            places = x[torch.randint(len(x), (layer.out_features,), device=x.device)]
            biases[name] = -(layer.weight * places).sum(1)

    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and info.depth > 1:
            layer.register_forward_pre_hook(functools.partial(visit, f"{name}.bias"))
    call(model, context.map(Tensor.clone))
    return biases


def affordable_steps(vectors: int, size: int) -> int:
    """How many Gauss-Newton steps a fit can take, with so many outputs in all and weights."""
    steps = min(_MOST_STEPS, _WORK // (vectors * size * min(vectors, size)))
    return steps if steps >= _FEWEST_STEPS else 0


class Refinement:
    """Levenberg-Marquardt steps on the whole objective, divided by its factor.

    A process makes some directions thousands of times as stiff as others, which slows Adam down.
    """

    def __init__(self, step: Step, pull: Quadratic, data: GaussNewton, scale: Tensor) -> None:
        self._network, self._pull = Network(step), pull
        self._data, self._scale = data, as_float64(scale)
        self._groups, self._sites = step.job.objective.groups, data.jacobians.sites
        data.jacobians.load(self._network.buffers())

    def run(self, mu: Tensor, steps: int) -> Tensor:
        """The weights that it reaches from `mu`, which are flat and in the Jacobians' order."""
        damping, costs, best = _STARTING_DAMPING, list[float](), mu
        for _ in range(steps):
            cost = self._cost(mu.requires_grad_())
            gradient, mu = as_float64(torch.autograd.grad(cost, mu)[0]) * self._scale, mu.detach()
            costs.append(float(cost.detach()))
            best = mu if costs[-1] == min(costs) else best
            if min(costs[:-_PATIENCE], default=math.inf) - min(costs) < _LEAST_GAIN:
                break
            # A step may go uphill a little. Otherwise a ReLU's kink would stop them all.
            limit = max([costs[0] + _UPHILL, *costs][-_PATIENCE:])
            root = self._root(mu)
            gram = root @ root.T if len(root) < len(mu) else root.T @ root
            while damping < _MOST_DAMPING:
                moved = mu - (self._scale * _solved(root, gram, 1 + damping, gradient)).to(mu)
                with torch.no_grad():
                    if moved.isfinite().all() and self._cost(moved) < limit:
                        mu, damping = moved, damping / 3
                        break
                damping = max(4 * damping, 1.0)
        return best

    def _cost(self, mu: Tensor) -> Tensor:
        data, weights = self._data, shaped(mu, self._sites)
        total = as_float64(self._pull.cost(self._network(weights, self._pull.batch)))
        for batch in data.batches:
            losses = data.loss(self._network(weights, batch), batch.target, **data.learned)
            weighted = losses if batch.weight is None else losses * batch.weight
            total = total + as_float64(weighted).sum() / data.factor
        for group in self._groups:
            own = as_float64(joined(pieces_of(mu, self._sites), group.sites))
            total = total + group.penalty.value(Block(Dirac(), group.sites, own, 0 * own.detach()))
        return total

    def _root(self, mu: Tensor) -> Tensor:
        jacobians: Jacobians = self._data.jacobians
        jacobians.load(shaped(mu, self._sites))
        roots = [each.dense(self._sites).flatten(0, 1) for each in self._data.roots()]
        prior = self._pull.root(jacobians.matrix(self._pull.batch)[1])
        return as_float64(torch.cat([prior, *roots])) * self._scale


def shaped(flat: Tensor, sites: Sequence[Site]) -> dict[str, Tensor]:
    """A flat vector as each site's parameter."""
    pieces = pieces_of(flat, sites)
    return {site.name: pieces[site.name].view(site.shape) for site in sites}


def _solved(root: Tensor, gram: Tensor, ridge: float, vector: Tensor) -> Tensor:
    """(R' R + ridge I)^-1 times the vector, from the smaller Gram matrix of R."""
    lower = torch.linalg.cholesky_ex(gram + torch.diag(gram.new_full((len(gram),), ridge)))[0]
    if len(gram) == len(vector):
        return torch.cholesky_solve(vector[:, None], lower)[:, 0]
    return (vector - torch.cholesky_solve((root @ vector)[:, None], lower)[:, 0] @ root) / ridge
