"""MNIST validation NLL against training time, for the ways to estimate the gradient.

    python benchmarks/time_to_nll.py --data DIR      # DIR as for examples/mnist.py

Local reparameterisation (Kingma, Salimans and Welling, 2015) draws each unit's input rather than
the weights. `fit` does not offer it, and this is the measurement behind that choice. It is written
out here with fit's own schedule, and charged only for its forward and backward passes.
Nor does it offer the natural gradient, which moves each mean by sigma**2 times its slope. Here that
replaces Adam's step within the fused pass, and is held to one sigma.
"""

import argparse
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

import priorwise as pw
from priorwise.data.sources import as_source
from priorwise.engine.job import Job
from priorwise.engine.options import Options
from priorwise.engine.update.rule import move_location, move_log_sigma
from priorwise.engine.update.slopes import FusedPass
from priorwise.formulas import TensorOperations

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from mnist import TRAINING_ROWS, network, read_mnist

NATURAL_RATE = 0.025  # the best of four, a factor of three apart
Data = tuple[Tensor, Tensor]


def through_fit(training: Data, epochs: int, seed: int, draws: int) -> tuple[pw.Posterior, float]:
    start = time.perf_counter()
    options = {"epochs": epochs, "draws": draws, "seed": seed, "progress": False}
    posterior = pw.fit(network(), training, factor=0.03, **options)
    return posterior, time.perf_counter() - start


def naturally(training: Data, epochs: int, seed: int) -> tuple[pw.Posterior, float]:
    def move(ops: Any, now: Any, gradient: Any, sigma: Any) -> dict[str, Any]:
        new = move_location(ops, now, gradient, sigma)
        step = NATURAL_RATE * now["per_unit"] * sigma * sigma * new["momentum"] / now["factor"]
        return new | {"location": now["location"] - ops.maximum(ops.minimum(step, sigma), -sigma)}

    uncached = mock.patch("priorwise.engine.update.fused.fused_pass", FusedPass)
    with uncached, mock.patch("priorwise.engine.update.slopes.move_location", move):
        return through_fit(training, epochs, seed, draws=1)


def local_logits(x: Tensor, mu: list[Tensor], sigma: list[Tensor]) -> Tensor:
    for layer in range(0, len(mu), 2):
        x = x.relu() if layer else x
        mean = linear(x, mu[layer], mu[layer + 1])
        variance = linear(x * x, sigma[layer] ** 2, sigma[layer + 1] ** 2)
        x = mean + variance.sqrt() * torch.randn_like(mean)
    return x


def locally(training: Data, epochs: int, seed: int) -> tuple[pw.Posterior, float]:
    model = network()
    job = Job(
        model,
        as_source(training, model[0].weight, "MNIST"),
        Options(factor=0.03, epochs=epochs, seed=seed),
    )
    group, seconds, count = job.step.groups[0], 0.0, 0
    state, ops = dict(group.tensors), TensorOperations(torch.float32, torch.device("cpu"))
    for _ in range(epochs):
        for batch in job.data.batches(job.batch_size, shuffle=True):
            count += 1
            sigma = state["log_sigma"].exp()
            mus, sigmas = (
                [view.requires_grad_() for view in group.buffers.layout.views(t.flatten()).values()]
                for t in (state["location"], sigma)
            )
            start = time.perf_counter()
            loss = cross_entropy(local_logits(batch.args[0], mus, sigmas), batch.target)
            slopes = torch.autograd.grad(loss * job.data.rows, mus + sigmas)
            seconds += time.perf_counter() - start
            by_mu, by_sigma = map(group.buffers.layout.pack, (slopes[:6], slopes[6:]))
            now, precision = state | job.recipe.rates(count)._asdict(), state["value scale"] ** -2
            state |= move_location(ops, now, by_mu + job.factor * precision * now["location"], 0.0)
            by_log_sigma = by_sigma * sigma + job.factor * (precision * sigma**2 - 1)
            step, state["log_sigma_square"] = move_log_sigma(ops, now, by_log_sigma)
            state["log_sigma"] = state["log_sigma"] + step
    group.tensors |= state
    return job.posterior(job.step.snapshot()), seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    x, y = read_mnist(options.data, "train")
    training, validation = zip(
        *(part.tensor_split([TRAINING_ROWS]) for part in (x, y)), strict=True
    )
    methods = {
        "one draw": lambda *arguments: through_fit(*arguments, draws=1),
        "an antithetic pair": lambda *arguments: through_fit(*arguments, draws=2),
        "local reparameterisation": locally,
        "natural gradient": naturally,
    }
    print("| Epochs |", *(f"{name} |" for name in methods))
    for epochs in options.epochs:
        cells = []
        for method in methods.values():
            torch.manual_seed(options.seed)
            posterior, seconds = method(training, epochs, options.seed)
            cells.append(f"{posterior.evaluate(validation)['nll']:.4f} in {seconds:.1f} s |")
        print(f"| {epochs} |", *cells, flush=True)


if __name__ == "__main__":
    main()
