"""What a sweep of 16 factors costs, in single fits with the same validation rows.

python benchmarks/sweep.py [--networks tiny mlp] [--device cuda]
"""

import argparse

import numpy as np
from networks import WORKLOADS, Workload
from step import median_milliseconds, show

import priorwise as pw


def compare(work: Workload, device: str, rounds: int) -> dict[str, float]:
    """Milliseconds per step, with all of the set-up and scoring."""
    (x, y), model = work.data(device), work.build().to(device)
    held_out = x[: len(x) // 9], y[: len(x) // 9]
    options = {"validation": held_out, "epochs": work.epochs, "batch_size": work.batch}
    options |= {"family": "gaussian", "progress": False}
    runs = {
        "priorwise": lambda: pw.fit(model, (x, y), factor=0.1, **options),
        "16 factors": lambda: pw.sweep(model, (x, y), np.geomspace(1e-3, 1, 16), **options),
    }
    return median_milliseconds(runs, work.steps, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--networks", nargs="+", choices=WORKLOADS, default=["tiny", "mlp"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for network in options.networks:
        show(network, compare(WORKLOADS[network], options.device, options.rounds))


if __name__ == "__main__":
    main()
