"""Knoblauch, Jewson and Damoulas's network benchmark, with KL, Renyi and a weighted KL.

    python experiments/knoblauch.py --data DIR [--sets yacht] [--splits 20]

Their set-up: one hidden layer of 50 units, a N(0, 1) prior, Adam at 1e-3, batches of 32, 500 epochs
and 100 draws, on the standard splits. Here the 100 draws are for prediction and training takes one
per step; the step follows a cosine whose mean is 1e-3; and scales start at 0.005. `--defaults`
takes priorwise's own steps and starting scales instead.

The weighted KL, at half weight, is the control: it shows whether Renyi's gain is more than that of
a weaker penalty. Their figures are read off a plot of 50 splits. DIR is as for outliers.py.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from outliers import standard_splits
from torch import nn

import priorwise as pw

PUBLISHED = {
    "KL": {"yacht": 1.78, "concrete": 3.08, "power-plant": 2.82},
    "Renyi 2": {"yacht": 1.66, "concrete": 3.06, "power-plant": 2.81},
}


def penalties() -> dict[str, pw.Penalty]:
    prior = torch.distributions.Normal(0.0, 1.0)
    return {"KL": pw.KL(prior), "Renyi 2": pw.Renyi(prior, alpha=2), "KL / 2": pw.KL(prior) / 2}


def one_split(train: np.ndarray, test: np.ndarray, seed: int, **choices: Any) -> list[float]:
    """Test NLL, RMSE and 90% coverage, in the target's own units."""
    centre, scale = train.mean(0), train.std(0)
    train, test = (((rows - centre) / scale) for rows in (train, test))
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(train.shape[1] - 1, 50), nn.ReLU(), nn.Linear(50, 1))
    data = train[:, :-1], train[:, -1]
    choices = {"family": "gaussian"} | choices
    posterior = pw.fit(model, data, epochs=500, batch_size=32, seed=seed, progress=False, **choices)
    metrics = posterior.evaluate((test[:, :-1], test[:, -1]), samples=100)
    return [metrics["nll"] + math.log(scale[-1]), metrics["rmse"] * scale[-1], metrics["coverage"]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=PUBLISHED["KL"], default=[*PUBLISHED["KL"]])
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--defaults", action="store_true")
    options = parser.parse_args()
    search = {} if options.defaults else {"lr": 2e-3, "init_sigma": 0.005}
    print("| Data | Penalty | Test NLL (standard error) | Published | RMSE | 90% coverage |")
    for name in options.sets:
        table = np.loadtxt(options.data / f"{name}.csv", delimiter=",", skiprows=1)
        for label, penalty in penalties().items():
            splits = enumerate(standard_splits(len(table), options.splits))
            results = np.array(
                [
                    one_split(table[a], table[b], i, penalty=penalty, **search)
                    for i, (a, b) in splits
                ]
            )
            nll, rmse, coverage = results.mean(0)
            error = results[:, 0].std(ddof=1) / math.sqrt(len(results))
            published = PUBLISHED.get(label, {}).get(name, "")
            cells = name, label, f"{nll:.3f} ({error:.3f})", published, f"{rmse:.2f}"
            print("|", *(f"{cell} |" for cell in cells), f"{coverage:.2f} |", flush=True)


if __name__ == "__main__":
    main()
