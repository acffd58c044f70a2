"""How much the family, the penalty and the factor matter, on small real data.

    python experiments/choices.py --data DIR [--splits 3]      # DIR as for outliers.py

Each row changes one choice from fit's defaults, for a network with one hidden layer of 50 units.
Cells give test NLL, then the coverage of 90% intervals or the accuracy, as means over the first
standard splits. The digits (Alpaydin and Kaynak) ship with scikit-learn.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from outliers import standard_splits
from sklearn.datasets import load_digits
from torch import nn

import priorwise as pw


def rows(factor: float, labels: bool) -> dict[str, dict[str, Any]]:
    """`factor` is where `auto` starts. It is held there, so that one thing changes at a time."""
    prior = pw.FanIn()
    penalties = {
        "Renyi, alpha 0.5": pw.Renyi(prior, alpha=0.5),
        "Renyi, alpha 2": pw.Renyi(prior, alpha=2),
        "Jeffreys": pw.Jeffreys(prior),
        "KL to N(0, 1)": pw.KL("-theta**2/2"),
        "KL to a Student-t": pw.KL(torch.distributions.StudentT(3.0, 0.0, 0.2)),
    }
    return {
        "defaults": {"factor": factor},
        "factor 1": {"factor": 1.0},
        "a tenth of the factor": {"factor": factor / 10},
        "Dirac family": {"family": "dirac", "factor": factor if labels else 1.0},
        "Laplace family": {"family": "laplace", "factor": factor},
        "low rank 4": {"family": "low-rank", "factor": factor},
        "full last layer, Dirac before": {"family": {"2": "full", "*": "dirac"}, "factor": 1.0},
    } | {name: {"penalty": penalty, "factor": factor} for name, penalty in penalties.items()}


def scores(x: np.ndarray, y: np.ndarray, splits: int) -> dict[str, np.ndarray]:
    labels, results = y.dtype.kind == "i", {}
    for seed, (train, test) in enumerate(standard_splits(len(y), splits)):
        inputs = x / 16 if labels else (x - x[train].mean(0)) / x[train].std(0)
        scale = 1 if labels else y[train].std()
        targets = y if labels else (y - y[train].mean()) / scale
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Linear(x.shape[1], 50), nn.ReLU(), nn.Linear(50, 10 if labels else 1)
        )
        data = inputs[train], targets[train]
        for name, choices in rows(pw.fit(model, data, epochs=0).factor, labels).items():
            given = {"family": "gaussian"} | choices
            posterior = pw.fit(model, data, seed=seed, progress=False, **given)
            metrics = posterior.evaluate((inputs[test], targets[test]), samples=100)
            found = [
                metrics["nll"] + math.log(scale),
                metrics["accuracy" if labels else "coverage"],
            ]
            results[name] = results.get(name, 0) + np.array(found) / splits
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    columns = {"digits": scores(*load_digits(return_X_y=True), options.splits)}
    for name in ("yacht", "energy", "concrete"):
        table = np.loadtxt(options.data / f"{name}.csv", delimiter=",", skiprows=1)
        columns[name] = scores(table[:, :-1], table[:, -1], options.splits)
    print("| Choice |", *(f"{name} |" for name in columns))
    for row in columns["digits"]:
        print(f"| {row} |", *("{:.3f}, {:.2f} |".format(*c[row]) for c in columns.values()))


if __name__ == "__main__":
    main()
