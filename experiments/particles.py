"""Particles against mean-field posteriors, on three regression sets.

python experiments/particles.py --data DIR [--splits 5]     # DIR as for outliers.py
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from outliers import standard_splits
from torch import Tensor, nn
from torch.distributions import Normal

import priorwise as pw

STANDARD = Normal(0.0, 1.0)


def show(*cells: object) -> None:
    print(
        "|",
        *(f"{c:.3f} |" if isinstance(c, float | Tensor) else f"{c} |" for c in cells),
        flush=True,
    )


def uci(options: argparse.Namespace) -> None:
    particles, kl = pw.Particles(16), pw.KL(STANDARD)
    methods = {
        "mean-field, tempered": {},  # at the factor that `auto` starts from
        "mean-field": {"penalty": kl},
        "ensemble": {"family": particles, "factor": 0},
        "Langevin": {"family": particles, "penalty": kl},
        "repulsive": {"family": particles, "penalty": kl + pw.MMD(STANDARD)},
    }
    show("Data", "Method", "Test NLL", "RMSE", "90% coverage")
    for name in ("yacht", "energy", "concrete"):
        table = np.loadtxt(options.data / f"{name}.csv", delimiter=",", skiprows=1)
        for method, choices in methods.items():
            results = []
            for seed, (train, test) in enumerate(standard_splits(len(table), options.splits)):
                scale = table[train].std(0)
                x, y = np.split((table - table[train].mean(0)) / scale, [-1], axis=1)
                torch.manual_seed(seed)
                model = nn.Sequential(nn.Linear(x.shape[1], 50), nn.ReLU(), nn.Linear(50, 1))
                data = x[train], y[train]
                factor = pw.fit(model, data, family="gaussian", epochs=0, seed=seed).factor
                own = choices or {"family": "gaussian", "factor": factor}
                posterior = pw.fit(model, data, seed=seed, progress=False, **own)
                nll, rmse, coverage = posterior.evaluate((x[test], y[test])).values()
                results.append([nll + math.log(scale[-1]), rmse * scale[-1], coverage])
            show(name, method, *np.mean(results, 0))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--splits", type=int, default=5)
    uci(parser.parse_args())


if __name__ == "__main__":
    main()
