"""Every way in to priorwise beside its fastest peer, as one table.

    make benchmark-setup
    .venv/bin/python benchmarks/compare.py [--data DIR] [--only step predict] [--device cuda]

A ratio is the fastest peer's time or memory over priorwise's, so above 1 is better. The scripts
beside this one say how each row is measured, and have more options. DIR holds MNIST/ and uci/;
without it, the rows that need real data are left out. It takes about 25 minutes.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import calculus
import cold
import numpy as np
import particles
import predict
import sweep
import torch
from networks import WORKLOADS, Written, dense
from peers import PEERS, with_adam
from step import after_set_up, median_milliseconds, through_fit

import priorwise as pw
from priorwise.engine.step import FEWEST_COMPILED_STEPS

ORDINARY = "ordinary training"
OWN_CLASS, MEMBERS = "as a class of one's own", "for each of 16 members"
COMPILED = "in a fit long enough to compile, after set-up"
BAYESIAN = [name for name in PEERS if name != ORDINARY]


class Row(NamedTuple):
    """A row of the table. `results` has priorwise's figure and its peers'."""

    work: str
    results: dict[str, float]
    unit: str = "ms"

    def __str__(self) -> str:
        peers = dict(self.results)
        own = peers.pop("priorwise")
        cells = [self.work, f"{own:,.3g} {self.unit}" if own < 1e3 else f"{own:,.0f} {self.unit}"]
        if not peers:
            return f"| {' | '.join(cells)} | | |"
        name = min(peers, key=peers.__getitem__)
        return f"| {' | '.join(cells)} | {name} | {peers[name] / own:.2f} |"


def only(results: dict[str, float], *names: str) -> dict[str, float]:
    return {name: results[name] for name in ("priorwise", *names)}


def timed_rounds(rounds: dict, steps: int, options: argparse.Namespace) -> dict[str, float]:
    return median_milliseconds(rounds, steps, options.rounds)


def steps(options: argparse.Namespace) -> Iterator[Row]:
    """On dense networks, where the method's own cost shows."""
    for name in ("tiny", "mlp", "wide", "deep", "narrow"):
        work = WORKLOADS[name]
        x, y = work.data(options.device)
        rounds = {"priorwise": through_fit(work, x, y)} | {
            n: PEERS[n](work, x, y) for n in BAYESIAN
        }
        if name == "tiny":
            own_class = dataclasses.replace(work, build=lambda: Written(8, 50, 10))
            rounds[OWN_CLASS] = through_fit(own_class, x, y)
            rounds[MEMBERS] = through_fit(work, x, y, members=16)
        if options.device != "cpu":
            rounds[COMPILED] = after_set_up(work, x, y, steps=FEWEST_COMPILED_STEPS)
        results = timed_rounds(rounds, work.steps, options)
        yield Row(f"`fit` step, {name}", only(results, *BAYESIAN))
        for kind, count in ((OWN_CLASS, 1), (MEMBERS, 16), (COMPILED, 1)):
            if kind in results:
                own = only(results, *BAYESIAN) | {"priorwise": results[kind] / count}
                yield Row(f"The same, {kind}", own)


def heavy_steps(options: argparse.Namespace) -> Iterator[Row]:
    """Where the network's own work is nearly all, so that the mark is ordinary training."""
    for name in ("lenet", "vgg13", "resnet", "encoder"):
        work = WORKLOADS[name]
        x, y = work.data(options.device)
        # XLA's convolutions are far slower on a CPU, and the layer converters no faster than IVON.
        in_jax = options.device != "cpu" and name in ("lenet", "vgg13")
        peers = BAYESIAN if in_jax else [ORDINARY, "IVON"]
        rounds = {"priorwise": after_set_up(work, x, y), "with set-up": through_fit(work, x, y)}
        if options.device != "cpu":
            rounds["with set-up, in bfloat16"] = through_fit(work, x, y, autocast=torch.bfloat16)
        kinds = [*rounds][1:]
        rounds |= {peer: PEERS[peer](work, x, y) for peer in peers}
        results = timed_rounds(rounds, work.steps, options)
        yield Row(f"`fit` step, {name}", only(results, *peers))
        for kind in kinds:
            own = only(results, *peers) | {"priorwise": results[kind]}
            yield Row(f"The same, {kind}, over {work.steps} steps", own)


def correlated_steps(options: argparse.Namespace) -> Iterator[Row]:
    """Beside our own mean-field step. A full covariance costs the cube of the number of weights."""
    for sizes in ((8, 10, 3), (8, 50, 10)):
        work = dataclasses.replace(WORKLOADS["tiny"], build=functools.partial(dense, *sizes))
        x, y = work.data(options.device)
        y %= sizes[-1]
        mean_field = timed_rounds({"mean-field": after_set_up(work, x, y)}, work.steps, options)
        for family, batches in (("low-rank", work.batches), ("full", 50)):
            short = dataclasses.replace(work, batches=batches, epochs=2)
            train = after_set_up(short, x[: short.rows], y[: short.rows], family=family)
            results = timed_rounds({"priorwise": train}, short.steps, options)
            yield Row(f"`fit` step, {family}, {'-'.join(map(str, sizes))}", results | mean_field)


def own_loop(options: argparse.Namespace) -> Iterator[Row]:
    for name in ("tiny", "mlp"):
        work = WORKLOADS[name]
        x, y = work.data(options.device)
        bnn = pw.Variational(work.build())
        rounds = {"priorwise": with_adam(bnn, pw.Variational.penalty, work, x, y)}
        rounds |= {peer: PEERS[peer](work, x, y) for peer in ("torchbnn", "bayesian-torch", "IVON")}
        results = timed_rounds(
            rounds | {ORDINARY: PEERS[ORDINARY](work, x, y)}, work.steps, options
        )
        yield Row(f"`Variational` step, {name}", only(results, *rounds))
        yield Row("The same", only(results, ORDINARY))


def predictions(options: argparse.Namespace) -> Iterator[Row]:
    settings = argparse.Namespace(
        device=options.device, peers=list(predict.PEERS), quick=False, cpu_time=False
    )
    for name, rows in (("mlp", 1), ("mlp", 10_000), ("lenet", 1), ("lenet", 1_000)):
        results = predict.compare(name, rows, settings)
        fresh = results.pop("priorwise, new seed")
        yield Row(f"`predict`, 32 draws, {name}, {rows:,} row{'s' * (rows > 1)}", results)
        if rows == 1:
            yield Row("The same, with a new seed each time", results | {"priorwise": fresh})


def members(options: argparse.Namespace) -> Iterator[Row]:
    for name in ("tiny", "mlp"):
        found = sweep.compare(WORKLOADS[name], options.device, min(options.rounds, 2))
        results = {"priorwise": found["16 factors"], "16 fits": 16 * found["priorwise"]}
        yield Row(f"`sweep` step, 16 factors, {name}", results)
    results = particles.compare(16, options.rounds)
    yield Row("Langevin step, 16 tiny networks", only(results, "posteriors"))
    yield Row("The same", only(results, "BlackJAX"))


def estimators(options: argparse.Namespace) -> Iterator[Row]:
    if not options.data:
        return
    sys.path.append(str(Path(__file__).parents[1] / "experiments"))
    from tables_regression import CatBoost, NGBoost

    from priorwise.tabular import Regressor

    def seconds(model: Any, table: np.ndarray) -> float:
        start = time.perf_counter()
        model.fit(table[:, :-1], table[:, -1])
        return time.perf_counter() - start

    for name, rows in (("concrete", 1_000), ("kin8nm", 7_373)):
        table = np.loadtxt(options.data / "uci" / f"{name}.csv", delimiter=",", skiprows=1)[:rows]
        seconds(Regressor(epochs=1), table[:50])  # pays for the imports
        own = {"priorwise": seconds(Regressor(random_state=0), table)}
        work = f"`Regressor.fit`, {name}, {rows:,} rows"
        yield Row(work, own | {"NGBoost": seconds(NGBoost(), table)}, "s")
        yield Row("The same", own | {"CatBoost": seconds(CatBoost(), table)}, "s")


def verdicts(options: argparse.Namespace) -> Iterator[Row]:
    cases = [(case["penalty"], case["family"], case["sigma"]) for case in calculus.CASES]
    times = [1e3 * calculus.timed(*case)[1] for case in cases]
    yield Row(
        f"`explain`, median of {len(cases)} penalties", {"priorwise": statistics.median(times)}
    )
    yield Row("The same, slowest", {"priorwise": max(times)})


def starts(options: argparse.Namespace) -> Iterator[Row]:
    command = "-m", "priorwise.cli"
    for work, arguments in {
        "`import priorwise`": ("-c", "import priorwise"),
        "`priorwise --help`": (*command, "--help"),
        "`priorwise explain`": (*command, "explain", "mu**2/2"),
        "`import torch` and then `pw.fit`": ("-c", "import priorwise as pw; pw.fit"),
    }.items():
        seconds = statistics.median(cold.timed(*arguments)[0] for _ in range(3))
        yield Row(f"Cold {work}", {"priorwise": seconds}, "s")
    if options.data:
        folder, seeds = options.data / "MNIST", options.rounds
        results = dict(cold.to_target(name, folder, seeds, options.device) for name in cold.EPOCHS)
        yield Row("Cold process to MNIST test NLL 0.055", results, "s")
        with tempfile.TemporaryDirectory() as out:
            table, model = options.data / "uci" / "concrete.csv", Path(out, "model")
            target = table.read_text().splitlines()[0].rpartition(",")[2]
            for verb, *arguments in (
                ("fit", table, "--target", target, "--out", model),
                ("predict", model, table, "--out", Path(out, "predictions.csv")),
            ):
                seconds = cold.timed(*command, verb, *arguments)[0]
                yield Row(f"Cold `priorwise {verb}`, concrete", {"priorwise": seconds}, "s")


def growth(trainer: str) -> float:
    """Of this process in MB, at its peak over ten steps on the wide network."""
    work = dataclasses.replace(WORKLOADS["wide"], batches=10)
    x, y = work.data("cpu")
    with predict.peak_memory() as peak:
        (through_fit if trainer == "priorwise" else PEERS[trainer])(work, x, y)()
    return peak[0]


def memory_and_files(options: argparse.Namespace) -> Iterator[Row]:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        results = {name: pool.submit(growth, name).result() for name in ("priorwise", *BAYESIAN)}
    yield Row("Peak memory of training, wide, with imports", results, "MB")
    model = WORKLOADS["wide"].build()
    posterior = predict.untrained(model, torch.randn(8, 784))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "posterior")
        calls: dict[str, Callable] = {"save": lambda: posterior.save(path)}
        for name, call in (calls | {"load": lambda: pw.load(path, model)}).items():
            own = predict.milliseconds(call, 0.5, time.perf_counter)
            yield Row(f"`{name}`, wide", {"priorwise": own})


SECTIONS = {
    "step": steps,
    "heavy": heavy_steps,
    "correlated": correlated_steps,
    "variational": own_loop,
    "predict": predictions,
    "members": members,
    "tables": estimators,
    "calculus": verdicts,
    "cold": starts,
    "memory": memory_and_files,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_float32_matmul_precision("high" if options.device != "cpu" else "highest")  # as JAX
    print("| Work | priorwise | Best peer | Ratio |\n|---|---|---|---|")
    for name in options.only:
        for row in SECTIONS[name](options):
            print(row, flush=True)


if __name__ == "__main__":
    main()
