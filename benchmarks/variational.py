"""Milliseconds per step of `pw.Variational` and of its peers, in one loop with fused Adam.

make benchmark-setup
.venv/bin/python benchmarks/variational.py [--networks mlp tiny] [--device cuda]
"""

import argparse

from networks import WORKLOADS
from peers import PEERS, _with_adam
from step import median_milliseconds, show

import priorwise as pw


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--networks", nargs="+", choices=WORKLOADS, default=["mlp"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for network in options.networks:
        work = WORKLOADS[network]
        x, y = work.data(options.device)
        bnn = pw.Variational(work.build())
        rounds = {"priorwise": _with_adam(bnn, pw.Variational.penalty, work, x, y)}
        for name in ("ordinary training", "torchbnn", "bayesian-torch"):
            rounds[name] = PEERS[name](work, x, y)
        title = f"{network}, batch {work.batch}, {options.device}"
        show(title, median_milliseconds(rounds, work.steps, options.rounds))


if __name__ == "__main__":
    main()
