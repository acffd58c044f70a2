"""The default Regressor's cost: a fit beside NGBoost's, and time and memory as the rows grow.

    .venv/bin/python benchmarks/tables.py [--data DIR] [--quick]

Times are CPU seconds on one thread, after a small fit that pays for imports. The comparison needs
DIR, which experiments/outliers.py describes; NGBoost is run as in experiments/tables_regression.py.
Each size is Friedman's first problem with five columns, in a process of its own.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import make_friedman1

from priorwise.tabular import Regressor

sys.path.append(str(Path(__file__).parents[1] / "experiments"))


def warm_up() -> None:
    torch.set_num_threads(1)
    Regressor(epochs=1).fit(*make_friedman1(50, random_state=0))


def seconds(model, x: np.ndarray, y: np.ndarray) -> float:
    start = time.process_time()
    model.fit(x, y)
    return time.process_time() - start


def beside_ngboost(folder: Path, quick: bool) -> None:
    from tables_regression import NGBoost

    warm_up()
    for name, rows in [("concrete", 1_000), ("kin8nm", 1_000), ("kin8nm", 7_373)][: 3 - quick]:
        table = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
        table = np.random.default_rng(0).permutation(table)[:rows]
        own, peer = (
            seconds(model, table[:, :-1], table[:, -1])
            for model in (Regressor(random_state=0), NGBoost())
        )
        print(f"{name}, {rows:,} rows: priorwise {own:.1f} s, NGBoost {peer:.1f} s", flush=True)


def peak_mebibytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def at_size(rows: int) -> None:
    warm_up()
    before, model = peak_mebibytes(), Regressor(random_state=0)
    cost = seconds(model, *make_friedman1(rows, 5, noise=1.0, random_state=0))
    added = peak_mebibytes() - before
    x, y = make_friedman1(5_000, 5, noise=1.0, random_state=1)
    scores = model.predict_distribution(x).metrics(y)
    print(
        f"{rows:>9,} rows: {cost:.1f} s, {added:.0f} MiB above {before:.0f}, "
        f"NLL {scores['nll']:.3f} (the noise's is 1.419), coverage {scores['coverage']:.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--rows", type=int, nargs="*", help="the sizes to try")
    parser.add_argument("--quick", action="store_true", help="stop at 100,000 rows")
    options = parser.parse_args()
    sizes = [10_000, 100_000, 1_000_000][: 3 - options.quick]
    for rows in sizes if options.rows is None else options.rows:
        process = multiprocessing.get_context("spawn").Process(target=at_size, args=[rows])
        process.start()
        process.join()
    if options.data:
        beside_ngboost(options.data, options.quick)


if __name__ == "__main__":
    main()
