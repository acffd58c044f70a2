"""The default Regressor beside its peers, on the standard splits of five UCI data sets.

    python experiments/tables_regression.py --data DIR [--methods priorwise] [--splits 20] [--mile]

Each line gives the means over the splits of the test NLL (with its standard error), the RMSE, the
coverage of 90% intervals, and the CPU seconds of a fit. `far` is the least, over the splits, of the
median sd ten standard deviations outside the data over the median sd on the test rows: first with
every column moved there, and then with the one column that gives the least.

The Gaussian process has a Matern 5/2 kernel with a length for each column. It learns those from
1,000 rows, and is conditioned on at most 4,000. NGBoost and CatBoost choose their number of trees
on a fifth of the rows, and are then refitted on all. outliers.py says what DIR holds.

--mile scores the Regressor as MILE's paper does: by a Gaussian with its mean and sd, on
standardised targets, with a fifth of the rows held out. It needs airfoil.csv in DIR, and
bike-hour.csv in ../tables from there.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from outliers import SETS, standard_splits
from scipy import stats
from sklearn.model_selection import train_test_split


class Priorwise:
    def fit(self, x, y):
        from priorwise.tabular import Regressor

        self.model = Regressor(random_state=0).fit(x, y)

    def moments(self, x):
        return self.model.predict(x, return_std=True)

    def scores(self, x, y):
        scores = self.model.predict_distribution(x).metrics(y)
        return scores["nll"], scores["rmse"], scores["coverage"]


class Peer:
    """Predicts a Gaussian."""

    def scores(self, x, y):
        mean, sd = self.moments(x)
        covered = abs(y - mean) <= stats.norm.ppf(0.95) * sd
        nll = -stats.norm.logpdf(y, mean, sd)
        return nll.mean(), np.sqrt(np.mean((y - mean) ** 2)), covered.mean()


class GaussianProcess(Peer):
    def fit(self, x, y):
        from sklearn.gaussian_process import GaussianProcessRegressor
        from sklearn.gaussian_process.kernels import Matern, WhiteKernel

        self.centre, self.scale = x.mean(0), x.std(0)
        x = (x - self.centre) / self.scale
        kernel = 1.0 * Matern(np.ones(x.shape[1]), nu=2.5) + WhiteKernel(0.1)
        with warnings.catch_warnings(action="ignore"):  # a useless column's length meets its bound
            kernel = (
                GaussianProcessRegressor(kernel, normalize_y=True).fit(x[:1000], y[:1000]).kernel_
            )
        self.model = GaussianProcessRegressor(kernel, normalize_y=True, optimizer=None)
        self.model.fit(x[:4000], y[:4000])

    def moments(self, x):
        return self.model.predict((x - self.centre) / self.scale, return_std=True)


class NGBoost(Peer):
    def fit(self, x, y):
        from ngboost import NGBRegressor

        cut = len(y) // 5
        trial = NGBRegressor(n_estimators=2000, verbose=False, random_state=0)
        trial.fit(x[cut:], y[cut:], x[:cut], y[:cut], early_stopping_rounds=50)
        self.model = NGBRegressor(
            n_estimators=trial.best_val_loss_itr + 1, verbose=False, random_state=0
        ).fit(x, y)

    def moments(self, x):
        found = self.model.pred_dist(x).params
        return found["loc"], found["scale"]


class CatBoost(Peer):
    def fit(self, x, y):
        from catboost import CatBoostRegressor

        cut, quiet = len(y) // 5, {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
        settings = {"loss_function": "RMSEWithUncertainty", "learning_rate": 0.03, **quiet}
        trial = CatBoostRegressor(2000, **settings)
        trial.fit(x[cut:], y[cut:], eval_set=(x[:cut], y[:cut]), early_stopping_rounds=50)
        self.model = CatBoostRegressor(trial.best_iteration_ + 1, **settings).fit(x, y)

    def moments(self, x):
        mean, variance = self.model.predict(x).T
        return mean, np.sqrt(variance)


METHODS = {"priorwise": Priorwise, "gp": GaussianProcess, "ngboost": NGBoost, "catboost": CatBoost}


def growth_far_away(method, x: np.ndarray, test: np.ndarray) -> tuple[float, float]:
    test, far, columns = test[:100], x.max(0) + 10 * x.std(0), np.eye(x.shape[1], dtype=bool)
    usual, everywhere, *singly = (
        np.median(method.moments(np.where(moved, far, test))[1])
        for moved in (False, True, *columns)
    )
    return everywhere / usual, min(singly) / usual


def run(name: str, table: np.ndarray, splits: int) -> np.ndarray:
    x, y, results = table[:, :-1], table[:, -1], []
    for train, test in standard_splits(len(y), splits):
        method, start = METHODS[name](), time.process_time()
        method.fit(x[train], y[train])
        seconds = time.process_time() - start
        far = growth_far_away(method, x[train], x[test])
        results.append([*method.scores(x[test], y[test]), seconds, *far])
        print(f"  split {len(results)}:", *(f"{v:.3f}" for v in results[-1]), file=sys.stderr)
    return np.array(results)


def as_mile_does(folder: Path) -> None:
    bikes = pd.read_csv(folder.parent / "tables" / "bike-hour.csv")
    bikes = bikes.drop(columns=["instant", "dteday", "casual", "registered"])
    for name, table in (("airfoil", pd.read_csv(folder / "airfoil.csv")), ("bike hours", bikes)):
        x, y = table.iloc[:, :-1], table.iloc[:, -1].to_numpy(float)
        x, test, y, truth = train_test_split(x, y, test_size=0.2, random_state=0)
        method, start = Priorwise(), time.process_time()
        method.fit(x, (y - y.mean()) / y.std())
        seconds = time.process_time() - start
        nll, rmse, _ = Peer.scores(method, test, (truth - y.mean()) / y.std())
        print(f"{name:12}nll {nll:.3f}  rmse {rmse:.3f}  {seconds:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--methods", nargs="+", default=["priorwise"], choices=METHODS)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--mile", action="store_true")
    options = parser.parse_args()
    if options.mile:
        as_mile_does(options.data)
        return
    for data in options.sets:
        table = np.loadtxt(options.data / f"{data}.csv", delimiter=",", skiprows=1)
        for name in options.methods:
            results = run(name, table, options.splits)
            nll, rmse, coverage, seconds = results[:, :4].mean(0)
            everywhere, singly = results[:, 4:].min(0)
            print(
                f"{data:12}{name:10}nll {nll:.3f} ± {stats.sem(results[:, 0]):.3f} "
                f"(first three splits {results[:3, 0].mean():.3f})  rmse {rmse:.3g}  "
                f"coverage {coverage:.3f}  far {everywhere:.1f}, {singly:.1f}  {seconds:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
