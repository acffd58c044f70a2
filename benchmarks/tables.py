"""The default Regressor's time and memory as the rows grow. compare.py has its peers.

    .venv/bin/python benchmarks/tables.py [--rows N ...] [--quick]

Times are CPU seconds on one thread, after a small fit that pays for imports.
Each size is Friedman's first problem with five columns, in a process of its own.
"""

import argparse
import multiprocessing
import resource
import sys
import time

import torch
from sklearn.datasets import make_friedman1

from priorwise.tabular import Regressor


def peak_mebibytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def at_size(rows: int) -> None:
    torch.set_num_threads(1)
    Regressor(epochs=1).fit(*make_friedman1(50, random_state=0))
    before, start = peak_mebibytes(), time.process_time()
    model = Regressor(random_state=0).fit(*make_friedman1(rows, 5, noise=1.0, random_state=0))
    cost, added = time.process_time() - start, peak_mebibytes() - before
    x, y = make_friedman1(5_000, 5, noise=1.0, random_state=1)
    scores = model.predict_distribution(x).metrics(y)
    print(
        f"{rows:>9,} rows: {cost:.1f} s, {added:.0f} MiB above {before:.0f}, "
        f"NLL {scores['nll']:.3f} (the noise's is 1.419), coverage {scores['coverage']:.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, nargs="*", help="the sizes to try")
    parser.add_argument("--quick", action="store_true", help="stop at 100,000 rows")
    options = parser.parse_args()
    sizes = [10_000, 100_000, 1_000_000][: 3 - options.quick]
    for rows in sizes if options.rows is None else options.rows:
        process = multiprocessing.get_context("spawn").Process(target=at_size, args=[rows])
        process.start()
        process.join()


if __name__ == "__main__":
    main()
