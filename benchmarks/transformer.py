"""A training step on a transformer of DistilBERT's size, and memory over a long run.

    make benchmark-setup
    .venv/bin/python benchmarks/transformer.py [--steps 3] [--long 10000]

The 67M weights are random, but priorwise is told that they are pretrained, so that it pays for a
prior centred on them. A step is the time from one forward pass to the next. "Held" counts every
tensor that is alive between steps, gradients included. "Peak" is the process's growth, so it
counts activations too. The long run is on a far smaller transformer. Each run has its own process.

AdamW is torch's fused one. On some processors priorwise multiplies matrices faster than torch's
layers do, so "quick AdamW" gets the same layers, which leaves the cost of being Bayesian.
"""

import argparse
import contextlib
import gc
import itertools
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import DistilBertConfig, DistilBertForSequenceClassification

import priorwise as pw
from priorwise.models.fast_cpu import use_fast_layers

ROWS, LR, WARM_UP = 10_000, 2e-5, 2
SMALL = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2, "vocab_size": 100}


class Enough(Exception):
    pass


def loop(model: nn.Module, optimiser: Any, data: list[Tensor], batch: int, step: Callable) -> None:
    for x, y in itertools.cycle(zip(*(part.split(batch) for part in data), strict=True)):
        step(lambda x=x, y=y: cross_entropy(model(x).logits, y))
        optimiser.step()


def descend(optimiser: Any, extra: Callable = lambda: 0) -> Callable:
    def step(loss: Callable) -> None:
        optimiser.zero_grad()
        (loss() + extra()).backward()

    return step


def adamw(build: Callable, data: list[Tensor], batch: int) -> None:
    model = build()
    optimiser = torch.optim.AdamW(model.parameters(), LR, fused=True)
    loop(model, optimiser, data, batch, descend(optimiser))


def quick_adamw(build: Callable, data: list[Tensor], batch: int) -> None:
    def quick() -> nn.Module:
        use_fast_layers(model := build())
        return model

    adamw(quick, data, batch)


def ivon(build: Callable, data: list[Tensor], batch: int) -> None:
    from ivon import IVON

    model = build()
    optimiser = IVON(model.parameters(), lr=0.01, ess=1e7)

    def step(loss: Callable) -> None:
        with optimiser.sampled_params(train=True):
            descend(optimiser)(loss)

    loop(model, optimiser, data, batch, step)


def fit(build: Callable, data: list[Tensor], batch: int) -> None:
    pw.fit(build(), tuple(data), pretrained=True, batch_size=batch, epochs=100, progress=False)


def variational(build: Callable, data: list[Tensor], batch: int) -> None:
    bnn = pw.Variational(build(), pretrained=True)
    optimiser = torch.optim.AdamW(bnn.parameters(), LR, fused=True)
    loop(bnn, optimiser, data, batch, descend(optimiser, lambda: bnn.penalty() / ROWS))


TRAINERS = {"AdamW": adamw, "quick AdamW": quick_adamw, "IVON": ivon, "fit": fit}
TRAINERS["Variational"] = variational


def watch(name: str, sizes: dict, shape: tuple[int, int], look: Callable[[int], None]) -> int:
    """Trains until `look`, which is called as each step starts, has had enough."""
    torch.manual_seed(0)
    config, steps, weights = DistilBertConfig(**sizes), itertools.count(), []

    def build() -> nn.Module:
        model = DistilBertForSequenceClassification(config)
        weights.append(model.num_parameters())
        model.register_forward_pre_hook(lambda m, _: look(next(steps)) if m.training else None)
        return model

    data = [torch.randint(1, config.vocab_size, (ROWS, shape[1])), torch.randint(2, (ROWS,))]
    with contextlib.suppress(Enough):
        TRAINERS[name](build, data, shape[0])
    return weights[0]


def held_bytes() -> int:
    gc.collect()
    tensors = [t for t in gc.get_objects() if issubclass(type(t), Tensor) and not t.is_meta]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def time_steps(name: str, shape: tuple[int, int], steps: int, clock: Callable) -> tuple:
    before, times, held = psutil.Process().memory_info().rss, [], []

    def after_step(optimiser: Any, *_: Any) -> None:
        if len(times) == 1:
            held.append(held_bytes())

    def look(step: int) -> None:
        if step == 1 and not held:  # `fit` has no optimiser object, and keeps its gradients
            held.append(held_bytes())
        times.append(clock())
        if step == WARM_UP + steps:
            raise Enough

    register_optimizer_step_post_hook(after_step)
    weights = watch(name, {}, shape, look)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    seconds = statistics.median(b - a for a, b in itertools.pairwise(times[WARM_UP:]))
    return seconds, held[0] / weights, (peak - before) / weights


def follow_memory(name: str, steps: int) -> list[float]:
    sizes = []

    def look(step: int) -> None:
        if step and step % (steps // 5) == 0:
            sizes.append(psutil.Process().memory_info().rss / 2**20)
        if step == steps:
            raise Enough

    watch(name, SMALL, (8, 8), look)
    return sizes


def apart(function: Callable, *arguments: Any) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--shape", nargs=2, type=int, default=[16, 128], help="rows and tokens")
    parser.add_argument("--steps", type=int, default=3, help="timed steps; 0 for none")
    parser.add_argument("--long", type=int, default=10_000, help="steps of the long run, or 0")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    first = None
    for name in TRAINERS if options.steps else ():
        seconds, held, peak = apart(time_steps, name, options.shape, options.steps, clock)
        first = first or seconds
        print(
            f"{name:<12} {seconds:6.3f} s {seconds / first:5.2f}x   "
            f"bytes per weight: {held:4.1f} held, {peak:4.1f} at peak",
            flush=True,
        )
    for name in ("fit", "Variational") if options.long else ():
        sizes = " ".join(f"{size:.1f}" for size in apart(follow_memory, name, options.long))
        print(f"{name:<12} MiB after each fifth of {options.long:,} steps: {sizes}", flush=True)


if __name__ == "__main__":
    main()
