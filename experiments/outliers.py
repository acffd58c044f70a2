"""Robust losses against gross outliers: UCI regression with a tenth of the targets corrupted.

    python experiments/outliers.py --data DIR [--sets concrete yacht] [--splits 5]

Each corrupted target moves up by 5 to 10 standard deviations of the clean targets. Only the test
rows are clean: the scaling of the targets sees the outliers too. The network has one hidden layer
of 50 units. The table gives RMSE on the test rows, as a mean over the first standard splits, and
its ratio to the clean fit's.

Every loss gets the same factor, the one that `auto` starts from, and otherwise the defaults. The
order was chosen with --tuning, which scores clean rows held out from the training set.

DIR holds concrete.csv, energy.csv, kin8nm.csv, power-plant.csv and yacht.csv, each with a header
and the target last. The UCI Machine Learning Repository has Concrete Compressive Strength (Yeh),
Energy Efficiency (Tsanas and Xifara; keep the heating load), Combined Cycle Power Plant (Tufekci
and Kaya) and Yacht Hydrodynamics (Gerritsma, Onnink and Versluis). OpenML has kin8nm (Ghahramani).
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

import priorwise as pw
from priorwise.objective.losses import BetaRobust, GammaRobust, Gaussian, Laplace, Loss, StudentT

SETS = ["concrete", "energy", "kin8nm", "power-plant", "yacht"]
SD_PER_MEDIAN_DEVIATION = 1.4826


def standard_splits(rows: int, count: int) -> Iterator[list[np.ndarray]]:
    """Hernandez-Lobato and Adams's training and test rows."""
    generator = np.random.RandomState(1)
    for _ in range(count):
        yield np.split(generator.permutation(rows), [round(0.9 * rows)])


def corrupt(y: np.ndarray, share: float, seed: int) -> np.ndarray:
    generator, y = np.random.default_rng(seed), y.copy()
    rows = generator.choice(len(y), round(share * len(y)), replace=False)
    y[rows] += generator.uniform(5, 10, len(rows)) * y.std()
    return y


def predict(x: np.ndarray, y: np.ndarray, new_x: np.ndarray, seed: int, **choices) -> np.ndarray:
    centre = np.median(y)
    scale = SD_PER_MEDIAN_DEVIATION * np.median(abs(y - centre))
    x, new_x = ((values - x.mean(0)) / x.std(0) for values in (x, new_x))
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(x.shape[1], 50), nn.ReLU(), nn.Linear(50, 1))
    data = x, (y - centre) / scale
    choices = {"family": "gaussian"} | choices
    factor = pw.fit(model, data, epochs=0, seed=seed, **choices).factor
    posterior = pw.fit(model, data, factor=factor, seed=seed, progress=False, **choices)
    return centre + scale * posterior.predict(new_x).mean.numpy()


def rmse(table: np.ndarray, loss: Loss, share: float, options: argparse.Namespace) -> float:
    x, y, errors = table[:, :-1], table[:, -1], []
    for seed, (train, test) in enumerate(standard_splits(len(table), options.splits)):
        if options.tuning:
            train, test = train[len(test) :], train[: len(test)]
        seen = corrupt(y[train], share, seed)
        predicted = predict(x[train], seen, x[test], seed, loss=loss)
        errors.append(np.sqrt(np.mean((predicted - y[test]) ** 2)))
    return float(np.mean(errors))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--outliers", type=float, default=0.1)
    parser.add_argument("--orders", type=float, nargs="+", default=[1.15])
    parser.add_argument(
        "--tuning", action="store_true", help="score on held-out training rows, not the test rows"
    )
    options = parser.parse_args()

    losses: dict[str, Loss] = {"log loss": Gaussian(), "Laplace": Laplace(), "t": StudentT()}
    for order in options.orders:
        losses[f"beta {order:g}"] = BetaRobust(Gaussian(), beta=order)
        losses[f"gamma {order:g}"] = GammaRobust(Gaussian(), gamma=order)
    print(f"| Data | log loss, clean | {' | '.join(losses)} |\n{'|---' * (len(losses) + 2)}|")
    for name in options.sets:
        path = options.data / f"{name}.csv"
        if not path.is_file():
            raise SystemExit(f"There is no {path}. See --help for the files that DIR must hold.")
        table = np.loadtxt(path, delimiter=",", skiprows=1)
        clean = rmse(table, Gaussian(), 0.0, options)
        found = [rmse(table, loss, options.outliers, options) for loss in losses.values()]
        cells = " | ".join(f"{error:.3g} ({error / clean:.2f}x)" for error in found)
        print(f"| {name} | {clean:.3g} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
