"""Milliseconds and peak memory to predict from 32 draws, beside the PyTorch peers.

    make benchmark-setup
    .venv/bin/python benchmarks/predict.py [--networks mlp lenet] [--rows 1 10000] [--quick]
    .venv/bin/python benchmarks/predict.py --memory    # many draws; 100M weights; save and load
    .venv/bin/python benchmarks/predict.py --backbone  # needs transformers

Everyone returns the mean of the class probabilities. Each peer is timed on the whole input and on
batches of 128 and 1,024 rows, and its best counts. priorwise keeps its last draws, so it is timed
with a new seed for each call as well as with the same one.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from networks import WORKLOADS, dense
from peers import as_bayesian_torch, as_torchbnn
from step import show
from torch import Tensor, nn

import priorwise as pw

DRAWS = 32
Predictor = Callable[[list[Tensor]], Tensor]  # from batches to each row's probabilities


def averaged(draw: Callable[[list[Tensor]], list[Tensor]]) -> Predictor:
    return torch.no_grad()(
        lambda batches: sum(torch.cat(draw(batches)).softmax(1) for _ in range(DRAWS)) / DRAWS
    )


def ivon(model: nn.Module) -> Predictor:
    from ivon import IVON

    optimiser = IVON(model.parameters(), lr=0.1, ess=50_000)

    def draw(batches: list[Tensor]) -> list[Tensor]:
        with optimiser.sampled_params():
            return [model(batch) for batch in batches]

    return averaged(draw)


def posteriors(model: nn.Module) -> Predictor:
    import torchopt
    from posteriors.vi import diag

    state = diag.init(dict(model.named_parameters()), torchopt.sgd(0.0), init_log_sds=-4.0)

    def draw(batches: list[Tensor]) -> list[Tensor]:
        weights = diag.sample(state)
        return [torch.func.functional_call(model, weights, batch) for batch in batches]

    return averaged(draw)


def by_layers(convert: Callable[[nn.Module], nn.Module]) -> Callable[[nn.Module], Predictor]:
    def peer(model: nn.Module) -> Predictor:
        device = next(model.parameters()).device
        converted = convert(model).to(device).eval()
        return averaged(lambda batches: [converted(batch) for batch in batches])

    return peer


PEERS = {
    "IVON": ivon,
    "torchbnn": by_layers(as_torchbnn),
    "bayesian-torch": by_layers(as_bayesian_torch),
    "posteriors": posteriors,
}


def untrained(model: nn.Module, x: Tensor) -> pw.Posterior:
    labels = torch.arange(len(x), device=x.device) % 2
    return pw.fit(model, (x, labels), factor=1.0, epochs=0, seed=0, progress=False)


@contextlib.contextmanager
def peak_memory() -> Iterator[list[float]]:
    """The most that the process grew, in MB, as the list's one entry."""
    process, done, peak = psutil.Process(), threading.Event(), [0.0]
    start = process.memory_info().rss

    def watch() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], (process.memory_info().rss - start) / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def milliseconds(call: Callable[[], object], seconds: float, clock: Callable[[], float]) -> float:
    """The median of as many calls as fit. The first is left out, unless it is the only one."""
    times: list[float] = []
    while sum(times) < seconds:
        start = clock()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(clock() - start)
    return 1e3 * statistics.median(times[1:] or times)


def compare(network: str, rows: int, options: argparse.Namespace) -> dict[str, float]:
    work, clock = WORKLOADS[network], time.process_time if options.cpu_time else time.perf_counter
    x = torch.randn(max(2, rows), *work.shape, device=options.device)
    posterior, x, seeds = (
        untrained(work.build().to(x.device), x[:128]),
        x[:rows],
        itertools.count(1),
    )
    seconds = 0.3 if options.quick else 3.0
    results = {
        name: milliseconds(call, seconds, clock)
        for name, call in {
            "priorwise": lambda: posterior.predict(x, DRAWS).probs,
            "priorwise, new seed": lambda: posterior.predict(x, DRAWS, seed=next(seeds)).probs,
        }.items()
    }
    sizes = {min(rows, size) for size in ([256] if options.quick else [128, 1024, rows])}
    for name in options.peers:
        predict = PEERS[name](work.build().to(x.device).eval())
        calls = [lambda size=size, predict=predict: predict(x.split(size)) for size in sizes]
        results[name] = min(milliseconds(call, seconds, clock) for call in calls)
    return results


def measured(title: str, call: Callable[[], object]) -> None:
    start = time.perf_counter()
    with peak_memory() as peak:
        call()
    print(f"  {title:<58} {time.perf_counter() - start:7.2f} s {peak[0]:7.0f} MB", flush=True)


def many_draws(rows: int, draws: int) -> None:
    x = torch.randn(rows, 8)
    posterior = untrained(dense(8, 50, 100), x[:128])
    title = f"{rows} rows, {draws} draws, 100 classes ({4e-4 * rows * draws:.0f} MB of outputs)"
    measured(title, lambda: posterior.predict(x, draws).model_entropy)


def many_weights() -> None:
    from priorwise.objective.block import Block, Site

    model, x = dense(784, 10_000, 9_200, 10), torch.randn(8, 784)
    small = untrained(dense(784, 2, 2, 10), x).contents  # a fit's own buffers would hide the peak
    sites = tuple(Site(name, tuple(p.shape)) for name, p in model.named_parameters())
    mu = nn.utils.parameters_to_vector(model.parameters()).detach()
    block = Block(pw.families.Gaussian(), sites, mu, torch.full_like(mu, 1e-3))
    posterior = pw.Posterior(dataclasses.replace(small, model=model, blocks=[block]))
    size = f"{len(mu) / 1e6:.0f}M weights ({mu.nbytes / 1e6:.0f} MB)"
    measured(f"{size}, 8 rows, 8 draws", lambda: posterior.predict(x, 8).probs)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "posterior.safetensors")
        measured(f"{size}, save", lambda: posterior.save(path))
        measured(f"{size}, load", lambda: pw.load(path, model))


def backbone() -> None:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    x = torch.randint(1000, (8, 64))
    for random in ("classifier", "layer.5."):
        model = DistilBertForSequenceClassification(DistilBertConfig()).eval()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(random in name or "classifier" in name)
        posterior = untrained(model, x)
        once = milliseconds(torch.no_grad()(functools.partial(model, x)), 1, time.process_time)
        own = milliseconds(functools.partial(posterior.predict, x, DRAWS), 1, time.process_time)
        print(f"  DistilBERT, random from {random} on: {DRAWS} draws cost {own / once:.1f} passes")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--networks", nargs="+", choices=WORKLOADS, default=["mlp", "lenet"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 10_000])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="fewer repeats, and one batch size")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--memory", action="store_true", help="how much large jobs grow a process")
    parser.add_argument("--backbone", action="store_true", help="the cost with frozen layers")
    options = parser.parse_args()
    if options.backbone:
        backbone()
        return
    if options.memory:
        jobs = [(many_draws, 4096, 256), (many_draws, 4096, 2048), (many_draws, 32768, 256)]
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            for job in [*jobs, (many_weights,)]:
                pool.submit(*job).result()
        return
    for network, rows in itertools.product(options.networks, options.rows):
        show(f"{network}, {rows} rows, {options.device}", compare(network, rows, options))


if __name__ == "__main__":
    main()
