"""Milliseconds per training step: priorwise beside its peers, interleaved in one run.

    make benchmark-setup
    .venv/bin/python benchmarks/step.py [--networks mlp tiny] [--members 16] [--device cuda]

priorwise is timed through whole calls to `fit`, so its figure includes checking the data and
setting up. The peers' set-up is left out, and so is everyone's first round, which compiles.
"""

import argparse
import cProfile
import dataclasses
import pstats
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from networks import WORKLOADS, Workload
from peers import PEERS, Round
from torch import Tensor

import priorwise as pw


def through_fit(work: Workload, x: Tensor, y: Tensor, **choices: Any) -> Round:
    model = work.build().to(x.device)
    return lambda: pw.fit(
        model,
        (x, y),
        factor=1.0,
        epochs=work.epochs,
        batch_size=work.batch,
        progress=False,
        **{"family": "gaussian"} | choices,
    )


def after_set_up(work: Workload, x: Tensor, y: Tensor, steps: int = 0, **choices: Any) -> Round:
    """Times a round's worth of a longer fit, of at least so many `steps`, past its first epoch."""
    marks: list[tuple[float, int]] = []
    longer = dataclasses.replace(work, epochs=max(work.epochs, steps // work.batches) + 1)
    train = through_fit(
        longer, x, y, callbacks=lambda s: marks.append((time.perf_counter(), s.step)), **choices
    )

    def timed() -> float:
        marks.clear()
        train()
        (start, first), (end, last) = marks[0], marks[-1]
        return (end - start) * work.steps / (last - first)

    return timed


def variants() -> dict[str, dict[str, Any]]:
    """Other objectives, to set beside the default's Gaussian KL."""
    prior = pw.FanIn()
    divergences = [
        pw.ReverseKL(prior),
        pw.Jeffreys(prior),
        pw.Renyi(prior, 2),
        pw.Alpha(prior, 0.5),
    ]
    divergences += [pw.Beta(prior, 1.5), pw.Gamma(prior, 1.5), pw.Fisher(prior)]
    divergences += [pw.Wasserstein(prior), pw.MMD(prior)]
    families = ["dirac", "laplace", "logistic", "uniform", "gumbel", "student-t"]
    return {
        "quartic + cosine prior": {"penalty": pw.KL("-(theta/0.2)**4 + cos(60*theta)")},
        "Laplace prior": {"penalty": pw.KL("-abs(theta)/0.05")},
        "Student-t prior": {"penalty": pw.KL(torch.distributions.StudentT(3.0, 0.0, 0.05))},
        "spike-and-slab prior": {"penalty": pw.KL(pw.priors.SpikeAndSlab(slab=0.1))},
        "horseshoe prior": {"penalty": pw.KL(pw.priors.Horseshoe(0.05))},
        **{repr(divergence): {"penalty": divergence} for divergence in divergences},
        **{f"{family} family": {"family": family} for family in families},
    }


def median_milliseconds(
    rounds: dict[str, Round],
    steps: int,
    repeats: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """A round that returns a number has timed itself."""
    times: dict[str, list[float]] = {name: [] for name in rounds}
    for _ in range(repeats + 1):
        for name, train in rounds.items():
            start = clock()
            own = train()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append((own if isinstance(own, float) else clock() - start) * 1e3 / steps)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def show(title: str, results: dict[str, float]) -> None:
    print(f"\n{title}, {torch.get_num_threads()} threads")
    for name, value in results.items():
        print(f"  {name:<28} {value:8.3f} ms  {value / results['priorwise']:6.2f}x", flush=True)


def profile(train: Round) -> None:
    """Each function's share of a round, without those that it calls."""
    train()
    profiler = cProfile.Profile()
    profiler.runcall(train)
    seconds = {
        f"{Path(key[0]).name} {key[2]}": own[2] for key, own in pstats.Stats(profiler).stats.items()
    }
    for name in sorted(seconds, key=seconds.get, reverse=True)[:12]:
        print(f"  {seconds[name] / sum(seconds.values()):4.0%}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--networks", nargs="+", choices=WORKLOADS, default=["mlp"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--variants", action="store_true", help="time other objectives, not peers")
    parser.add_argument("--members", type=int, help="also time a step of this many members")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--quick", action="store_true", help="one round after the first")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--profile", action="store_true", help="show where the time goes")
    options = parser.parse_args()
    torch.set_float32_matmul_precision("high" if options.device != "cpu" else "highest")  # as JAX
    clock = time.process_time if options.cpu_time else time.perf_counter
    repeats = 1 if options.quick else options.rounds
    for network in options.networks:
        work = WORKLOADS[network]
        x, y = work.data(options.device)
        rounds = {"priorwise": through_fit(work, x, y)}
        if options.profile:
            profile(rounds["priorwise"])
            continue
        if options.members:
            rounds[f"{options.members} members"] = through_fit(work, x, y, members=options.members)
        if options.variants:
            rounds |= {name: through_fit(work, x, y, **own) for name, own in variants().items()}
        else:
            rounds |= {name: PEERS[name](work, x, y) for name in options.peers}
        title = f"{network}, batch {work.batch}, {options.device}"
        show(title, median_milliseconds(rounds, work.steps, repeats, clock))


if __name__ == "__main__":
    main()
