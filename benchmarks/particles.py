"""A Langevin ensemble of small networks: time per step beside its peers, and memory.

    make benchmark-setup
    .venv/bin/python benchmarks/particles.py [--members 16]

priorwise is timed through whole calls to `fit`, as in step.py.
"""

import argparse
import multiprocessing
import resource
from functools import partial
from typing import Any

import torch
from networks import WORKLOADS, Workload
from peers import Round, batches, in_jax
from step import median_milliseconds, show, through_fit
from torch import Tensor
from torch.nn.functional import cross_entropy

import priorwise as pw

STEP_SIZE = 1e-5


def looped(work: Workload, x: Tensor, y: Tensor, members: int) -> Round:
    """Plain PyTorch: each member's own forward, backward and Langevin update."""
    models = [work.build() for _ in range(members)]

    def train() -> None:
        for inputs, labels in batches(work, x, y):
            for model in models:
                weights = list(model.parameters())
                loss = cross_entropy(model(inputs), labels) * work.rows
                with torch.no_grad():
                    for w, slope in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                        w.sub_(slope.add_(w), alpha=STEP_SIZE)
                        w.add_(torch.randn_like(w), alpha=(2 * STEP_SIZE) ** 0.5)

    return train


def with_posteriors(work: Workload, x: Tensor, y: Tensor, members: int) -> Round:
    import posteriors

    model = work.build()

    def log_posterior(weights: dict[str, Tensor], batch: tuple) -> tuple[Tensor, Tensor]:
        logits = torch.func.functional_call(model, weights, batch[0])
        log_prior = -sum(w.square().sum() for w in weights.values()) / 2
        return log_prior - cross_entropy(logits, batch[1]) * work.rows, torch.tensor([])

    sgld = posteriors.sgmcmc.sgld.build(log_posterior, lr=STEP_SIZE)
    stacked = torch.func.stack_module_state([work.build() for _ in range(members)])[0]
    state = torch.vmap(sgld.init)({name: w.detach() for name, w in stacked.items()})
    update = torch.vmap(sgld.update, in_dims=(0, None), randomness="different")

    def train() -> None:
        nonlocal state
        for batch in batches(work, x, y):
            state = update(state, batch)[0]

    return train


def with_blackjax(work: Workload, x: Tensor, y: Tensor, members: int) -> Round:
    import blackjax
    import jax

    layers = work.build()
    data = jax.numpy.asarray(x.numpy()), jax.numpy.asarray(y.numpy())
    start = [[jax.numpy.asarray(p.detach().numpy()) for p in own.parameters()] for own in layers]
    state = jax.tree.map(lambda w: jax.numpy.stack([w] * members), start)

    def log_posterior(weights: Any, batch: tuple) -> Any:
        logits, labels = batch
        for layer, own in zip(layers, weights, strict=True):
            logits = in_jax(layer, logits, *own)
        picked = jax.numpy.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)
        return picked.mean() * work.rows - sum((w**2).sum() for w in jax.tree.leaves(weights)) / 2

    sgld, key = blackjax.sgld(jax.grad(log_posterior)), jax.random.PRNGKey(0)

    @partial(jax.jit, donate_argnums=1)
    def update(key: Any, state: Any, x: Any, y: Any, rows: Any) -> tuple:
        keys = jax.random.split(key, members + 1)
        step = jax.vmap(sgld.step, in_axes=(0, 0, None, None))
        return keys[0], step(keys[1:], state, (x[rows], y[rows]), STEP_SIZE)

    def train() -> None:
        nonlocal key, state
        for _ in range(work.epochs):
            for rows in torch.randperm(work.rows).view(-1, work.batch).int().numpy():
                key, state = update(key, state, *data, rows)
        jax.block_until_ready(state)

    return train


def peak_mebibytes(count: int) -> float:
    work = WORKLOADS["tiny"]
    x, y = work.data("cpu")
    pw.fit(work.build(), (x[:320], y[:320]), family=pw.Particles(count), epochs=4, progress=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def compare(members: int, repeats: int) -> dict[str, float]:
    work = WORKLOADS["tiny"]
    x, y = work.data("cpu")
    langevin = {"family": pw.Particles(members), "penalty": pw.KL("-theta**2/2")}
    rounds = {"priorwise": through_fit(work, x, y, **langevin)}
    peers = {
        "a loop over members": looped,
        "posteriors": with_posteriors,
        "BlackJAX": with_blackjax,
    }
    rounds |= {name: peer(work, x, y, members) for name, peer in peers.items()}
    return median_milliseconds(rounds, work.steps, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--members", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("Peak memory of a fresh process:")
    for count in (16, 4_000, 8_000, 16_000):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"  {count:>6,} particles {pool.apply(peak_mebibytes, [count]):7.0f} MiB")

    show(f"{options.members} tiny networks", compare(options.members, options.rounds))


if __name__ == "__main__":
    main()
