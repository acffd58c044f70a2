"""Conformal calibration: its coverage against the Beta law, and its widths and times beside MAPIE.

python experiments/conformal.py law [--resamples 1000]
python experiments/conformal.py peer --data DIR [--splits 3]

`law` calibrates a line on data from a curve, and a barely trained classifier. `peer` needs MAPIE,
and a DIR of UCI's airfoil, concrete, energy, kin8nm and power-plant as CSV, with the target last.
Of each, 60% trains, 20% calibrates and 20% tests. "same" wraps MAPIE around our own fitted model.
"""

import argparse
import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.ensemble import HistGradientBoostingRegressor
from torch import Tensor, nn

import priorwise as pw
from priorwise.posterior.conformal import CalibratedRows
from priorwise.tabular import Regressor

LEVEL, ROWS, POOL = 0.9, 49, 20_000
SETS = ("airfoil", "concrete", "energy", "kin8nm", "power-plant")


def curve(rows: int, group: int | None = None) -> tuple[Tensor, Tensor]:
    second = torch.randint(2, (rows,)) if group is None else torch.full((rows,), group)
    x = torch.stack([torch.randn(rows), second.float()], 1)
    return x, x[:, 0] ** 2 + (0.2 + 2 * x[:, 1]) * torch.randn(rows)


def rings(rows: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(rows, 2)
    return x, (1.5 * x.norm(dim=1)).long().clamp(max=2)


def law(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    settings: dict[str, Any] = {"family": "gaussian", "epochs": 20, "progress": False}
    line = pw.fit(nn.Linear(2, 1), curve(200), loss=pw.losses.Gaussian(0.05), **settings)
    classifier = pw.fit(nn.Linear(2, 3), rings(200), **settings)
    (x, y), (features, labels) = curve(POOL), rings(POOL)
    # One prediction of a large pool stands in for the distribution, under each calibration.
    of_x, of_features, found = line.predict(x), classifier.predict(features), defaultdict(list)

    def covered(posterior: pw.Posterior, groups: Any = None) -> Tensor:
        rows = CalibratedRows(posterior.contents.calibration, groups)
        low, high = of_x.with_calibration(rows).interval(LEVEL)
        return ((low <= y) & (y <= high)).double()

    groups = x[:, 1].tolist()
    for _ in range(options.resamples):
        found["intervals"].append(covered(line.calibrate(curve(ROWS))).mean())
        both = [torch.cat(parts) for parts in zip(curve(ROWS, 0), curve(ROWS, 1), strict=True)]
        inside = covered(line.calibrate(both, by=1), groups)
        for group in (0, 1):
            found[f"group {group}"].append(inside[x[:, 1] == group].mean())
        rows = CalibratedRows(classifier.calibrate(rings(ROWS)).contents.calibration)
        found["sets"].append(
            of_features.with_calibration(rows).sets(LEVEL)[range(POOL), labels].double().mean()
        )
    rank = math.ceil((ROWS + 1) * LEVEL - 1e-9)
    beta = stats.beta(rank, ROWS + 1 - rank)
    print(f"{'Beta law':10} mean {beta.mean():.4f}  sd {beta.std():.4f}")
    for name, values in found.items():
        shares = np.array(values)
        p_value = stats.kstest(shares, beta.cdf).pvalue
        print(f"{name:10} mean {shares.mean():.4f}  sd {shares.std():.4f}  KS p {p_value:.2f}")


def timed(function: Callable, *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def one_split(x: np.ndarray, y: np.ndarray, seed: int) -> dict[str, list[float]]:
    """Each method's coverage, width, seconds to fit, and seconds to calibrate and predict."""
    from mapie import regression

    order = np.random.default_rng(seed).permutation(len(y))
    training, held, test = (
        (x[r], y[r]) for r in np.split(order, [len(y) * 3 // 5, len(y) * 4 // 5])
    )

    def of_mapie(method: Any) -> tuple[np.ndarray, np.ndarray]:
        return tuple(method.conformalize(*held).predict_interval(test[0])[1][..., 0].T)

    def of_ours(model: Regressor) -> tuple[np.ndarray, np.ndarray]:
        return model.calibrate(*held).predict_interval(test[0], LEVEL)

    trees = HistGradientBoostingRegressor(loss="quantile", random_state=seed)
    ours, seconds = timed(Regressor(random_state=seed).fit, *training)
    quantiles = timed(regression.ConformalizedQuantileRegressor(trees, LEVEL).fit, *training)
    methods = {
        "same": (of_mapie, regression.SplitConformalRegressor(ours, LEVEL), seconds),
        "ours": (of_ours, ours, seconds),
        "CQR, trees": (of_mapie, *quantiles),
    }
    found = {}
    for name, (intervals, fitted, fitting) in methods.items():
        (low, high), rest = timed(intervals, fitted)
        found[name] = [
            ((low <= test[1]) & (test[1] <= high)).mean(),
            (high - low).mean(),
            fitting,
            rest,
        ]
    return found


def peer(options: argparse.Namespace) -> None:
    print(f"{'':24} coverage     width  fit, s  calibrate and predict, s")
    for name in SETS:
        table = pd.read_csv(options.data / f"{name}.csv").to_numpy(float)
        splits = [one_split(table[:, :-1], table[:, -1], seed) for seed in range(options.splits)]
        for method in splits[0]:
            coverage, width, fitting, rest = np.mean([each[method] for each in splits], 0)
            print(
                f"{name:12} {method:11} {coverage:8.3f} {width:9.4g} {fitting:7.2f} {rest:7.3f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("experiment", choices=["law", "peer"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--resamples", type=int, default=1000)
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    (law if options.experiment == "law" else peer)(options)


if __name__ == "__main__":
    main()
