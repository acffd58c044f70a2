"""`factor="auto"` against the best factor of a sweep, and against the paper's heuristic.

    python experiments/auto_factor.py --data DIR --fashion DIR --cifar PATH --out results.json

Every fit gets the same training and validation rows and otherwise the defaults. The table gives
test NLL, as a mean over each task's seeds; for regression, the targets are standardised. The best
swept factor is picked on the test rows themselves, which favours it. "Alone" is `auto` without the
validation rows. The cost is `auto`'s processor time over that of a fit with a fixed factor.

--data holds MNIST/, uci/ (see outliers.py) and tables/, with titanic.csv (Cason and Harrell) and
winequality-red.csv (Cortez et al.). images.py describes the image sets. Results already in --out
are not run again.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from factor_tasks import TASKS, Folders, Task

import priorwise as pw

FINE = [0.002, 0.004, 0.008, 0.015, 0.03, 0.06, 0.12, 0.25, 0.5, 1.0]
COARSE = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]  # for the image tasks, where a fit is costly
METHODS = ["sweep", "heuristic", "heuristic-rescaled", "auto", "alone"]


def run(method: str, task: Task, splits: tuple, seed: int) -> dict:
    training, validation, test = splits
    torch.manual_seed(seed)
    model, start = task.network(), time.process_time()
    options = {"epochs": task.epochs, "seed": seed, "progress": False}
    options["validation"] = None if method == "alone" else validation
    if method == "sweep":
        factors = FINE if task.seeds > 1 else COARSE
        return {
            "factor": factors,
            "nll": pw.sweep(model, training, factors, **options).scores(test),
        }
    options |= {"family": "gaussian"}
    posterior = pw.fit(model, training, factor="auto" if method == "alone" else method, **options)
    found = {"factor": posterior.factor, "seconds": time.process_time() - start}
    if method == "auto":
        start = time.process_time()
        pw.fit(model, training, factor=posterior.factor, **options)
        found["fixed seconds"] = time.process_time() - start
    return found | {"nll": posterior.evaluate(test)["nll"]}


def row(name: str, task: Task, results: dict, rows: int, labels: bool) -> str:
    def mean(method: str, key: str = "nll") -> np.ndarray:
        return np.mean([results[f"{name}/{method}/{seed}"][key] for seed in range(task.seeds)], 0)

    best = np.nanargmin(mean("sweep"))
    least = mean("sweep")[best]

    def gap(method: str) -> str:
        nll = mean(method)
        return (
            f"{nll:.3f} ({nll / least - 1:+.0%})" if labels else f"{nll:.3f} ({nll - least:+.2f})"
        )

    cells = [
        f"{name}{'*' * task.set_aside}",
        f"{rows:,}",
        f"{least:.3f} at {mean('sweep', 'factor')[best]:g}",
    ]
    cells += [f"{gap('auto')} at {mean('auto', 'factor'):.2g}", gap("alone")]
    cells += [f"{mean('auto', 'seconds') / mean('auto', 'fixed seconds'):.2f}"]
    return f"| {' | '.join([*cells, gap('heuristic'), gap('heuristic-rescaled')])} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("data", "fashion", "cifar", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()

    folders = Folders(options.data, options.fashion, options.cifar)
    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    print(
        "| Task | Rows | Best swept | auto | Alone | Cost | Heuristic | Rescaled |\n"
        + "|---" * 8
        + "|"
    )
    for name in options.tasks:
        task = TASKS[name]
        for seed in range(task.seeds):
            splits = task.split(folders, seed)
            for method in options.methods:
                if (key := f"{name}/{method}/{seed}") not in results:
                    results[key] = run(method, task, splits, seed)
                    options.out.write_text(json.dumps(results))
        if options.methods == METHODS:
            targets = splits[0][1]
            print(
                row(name, task, results, len(targets), not targets.is_floating_point()), flush=True
            )


if __name__ == "__main__":
    main()
