"""The yardstick for any change to a default: are the error bars right where they are weakest?

    python experiments/trust.py --data DIR [PART ...] [--seeds 3] [--peers]

The parts are `numbers` and `labels` (20 to 300 rows), `gaps`, `random`, `hmc`, `optimisation` and
`images`. DIR holds `uci/` as for tables_regression.py, `tables/winequality-red.csv` (Cortez et
al.), `hmc/` (Foong et al.'s two clusters), MNIST as for examples/mnist.py, and `fashion-mnist/`
unless `--fashion` names another folder. `--peers` needs laplace-torch.
"""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.distributions import Normal

import priorwise as pw

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from mnist import network, read_mnist

UCI = ("airfoil", "concrete", "energy", "kin8nm", "power-plant", "yacht")
SIZES, MOST_TEST_ROWS, MOST_PROCESS_ROWS = (20, 50, 100, 300), 1_000, 500
Rows = tuple[np.ndarray, np.ndarray]


def mlp(*widths: int, activation: type = nn.ReLU, seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[m for a, b in pairs for m in (nn.Linear(a, b), activation())][:-1])


def fit(model: nn.Module, data: tuple, seed: int = 0, **options: object) -> pw.Posterior:
    return pw.fit(model, data, seed=seed, progress=False, **options)


def table(path: Path) -> Rows:
    values = pd.read_csv(path, sep=None, engine="python").to_numpy(float)
    return values[:, :-1], values[:, -1]


def standardised(x: np.ndarray, train: np.ndarray) -> np.ndarray:
    sd = x[train].std(0)
    return (x - x[train].mean(0)) / np.where(sd > 0, sd, 1.0)


def few_rows(rows: int, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    order, size = np.random.default_rng(seed).permutation(rows), min(size, int(0.85 * rows))
    return order[:size], order[size : size + MOST_TEST_ROWS]


def gaussian_scores(mean: np.ndarray, sd: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    z = (y - mean) / sd
    return np.mean(z**2 / 2 + np.log(sd * math.tau**0.5)), np.mean(abs(z) < 1.645)


def default_scores(
    x: np.ndarray, y: np.ndarray, train: np.ndarray, test: np.ndarray, seed: int, **options: object
) -> tuple[float, float]:
    posterior = fit(mlp(x.shape[1], 50, 1, seed=seed), (x[train], y[train]), seed, **options)
    scores = posterior.evaluate((x[test], y[test]))
    return scores["nll"], scores["coverage"]


def shown(pairs: list) -> str:
    return "{:6.2f}, {:.2f}".format(*np.mean(pairs, 0))


def numbers(options: argparse.Namespace) -> None:
    print("NLL on standardised targets, and coverage of 90% intervals, at", SIZES, "rows")
    sets = {name: table(options.data / f"uci/{name}.csv") for name in UCI}
    sets["diabetes"] = datasets.load_diabetes(return_X_y=True)
    sets["red wine"] = table(options.data / "tables/winequality-red.csv")
    everything = []
    for name, (x, y) in sets.items():
        found = [
            [default_scores(x, y / y.std(), *few_rows(len(x), n, s), s) for s in options.seeds]
            for n in SIZES
        ]
        everything.append(found)
        print(f"{name:12}", *map(shown, found), sep=" | ", flush=True)
    print(f"{'mean':12}", *map(shown, np.mean(everything, 0)), sep=" | ")


def labels(options: argparse.Namespace) -> None:
    print("NLL, and that of logistic regression, at", SIZES, "rows")
    names = ("breast_cancer", "digits", "iris", "wine")
    sets = {name: getattr(datasets, f"load_{name}")(return_X_y=True) for name in names}
    x, y = table(options.data / "tables/winequality-red.csv")
    sets["good wine"] = x, (y > 5).astype(int)
    x, y = datasets.load_diabetes(return_X_y=True)
    sets["diabetes"] = x, (y > np.median(y)).astype(int)

    def both(x: np.ndarray, y: np.ndarray, size: int, seed: int) -> tuple[float, float]:
        size, rows = min(size, int(0.7 * len(x))), np.arange(len(x))
        train, test = train_test_split(rows, train_size=size, stratify=y, random_state=seed)
        test, x = test[:MOST_TEST_ROWS], standardised(x, train)
        posterior = fit(mlp(x.shape[1], 64, 64, y.max() + 1, seed=seed), (x[train], y[train]), seed)
        peer = LogisticRegression(max_iter=1_000).fit(x[train], y[train])
        probs = peer.predict_proba(x[test])[y[test, None] == peer.classes_]
        return posterior.evaluate((x[test], y[test]))["nll"], -np.log(probs).mean()

    for name, (x, y) in sets.items():
        cells = (shown([both(x, y, size, seed) for seed in options.seeds]) for size in SIZES)
        print(f"{name:14}", *cells, sep=" | ", flush=True)


def trained(x: Tensor, y: Tensor, seed: int) -> nn.Module:
    """A network as it is usually trained: by Adam, with a little weight decay."""
    model = mlp(x.shape[1], 50, 1, seed=seed)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps := 1_500)
    for rows in torch.randint(len(x), (steps, 128)):
        optimiser.zero_grad()
        nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
        optimiser.step(), schedule.step()
    return model


def peers(x: np.ndarray, y: np.ndarray, test: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The means and sds of laplace-torch, of five networks, and of a Gaussian process."""
    from laplace import Laplace

    inputs, targets, new = (torch.tensor(each).float() for each in (x, y[:, None], test))
    networks = [trained(inputs, targets, seed) for seed in range(5)]
    laplace = Laplace(networks[0], "regression", "all", "full")
    laplace.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), 512))
    logs = torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.Adam([logs], 0.2)
    for _ in range(60):
        optimiser.zero_grad()
        (-laplace.log_marginal_likelihood(*logs.exp().split(1))).backward()
        optimiser.step()
    with torch.no_grad():
        mean, variance = laplace(new)
        linearised = mean.flatten(), (variance.flatten() + laplace.sigma_noise**2).sqrt()
        outputs = torch.stack([each(new).flatten() for each in networks])
        noise = torch.stack([(each(inputs) - targets).square().mean() for each in networks]).mean()
        ensemble = outputs.mean(0), (outputs.var(0) + noise).sqrt()
    # The process learns its kernel on some rows, and is then conditioned on more.
    kernel = 1.0 * kernels.Matern(np.ones(x.shape[1]), nu=2.5) + kernels.WhiteKernel(0.1)
    order = np.random.default_rng(0).permutation(len(x))
    few, many = order[: MOST_PROCESS_ROWS // 2], order[: 4 * MOST_PROCESS_ROWS]
    kernel = GaussianProcessRegressor(kernel).fit(x[few], y[few]).kernel_
    process = GaussianProcessRegressor(kernel, optimizer=None).fit(x[many], y[many])
    found = [(mean.numpy(), sd.numpy()) for mean, sd in (linearised, ensemble)]
    return [*found, process.predict(test, return_std=True)]


def gaps(options: argparse.Namespace) -> None:
    others = "; laplace-torch; five networks; a Gaussian process" if options.peers else ""
    print(f"NLL and coverage on the middle third of each input: the default{others}")
    for name in options.sets:
        (x, y), found = table(options.data / f"uci/{name}.csv"), []
        for column in range(x.shape[1]):
            first, test, last = np.array_split(np.argsort(x[:, column], kind="stable"), 3)
            train = np.concatenate([first, last])
            found.append([default_scores(x, y, train, test, options.seeds[0] + column)])
            if options.peers:
                centre, unit, inputs = y[train].mean(), y[train].std(), standardised(x, train)
                for mean, sd in peers(inputs[train], (y[train] - centre) / unit, inputs[test]):
                    found[-1].append(gaussian_scores(centre + unit * mean, unit * sd, y[test]))
        print(f"{name:12}", *map(shown, zip(*found, strict=True)), sep=" | ", flush=True)


def random(options: argparse.Namespace) -> None:
    print("NLL, coverage and CPU seconds on the standard splits: the default; mean-field")
    for name in options.sets:
        (x, y), cells = table(options.data / f"uci/{name}.csv"), []
        for family in (None, "gaussian"):
            generator, start, found = np.random.RandomState(1), time.process_time(), []
            for seed in options.seeds:
                train, test = np.split(generator.permutation(len(x)), [round(0.9 * len(x))])
                found.append(default_scores(x, y, train, test, seed, family=family))
            cells.append(f"{shown(found)}, {(time.process_time() - start) / len(found):.1f}")
        print(f"{name:12}", *cells, sep=" | ", flush=True)


def hmc(options: argparse.Namespace) -> None:
    print("The sd midway between two clusters, under the reference's prior and noise; HMC's")
    for name, gain in (("foong_1HL", 4.0), ("foong_1HL_root2", 2**0.5)):
        published = np.load(options.data / f"hmc/{name}.npz")
        penalty = {"*.bias": pw.KL(Normal(0.0, 1.0)), "*.weight": pw.KL(pw.FanIn(gain))}
        given = {"penalty": penalty, "loss": pw.losses.Gaussian(noise=0.1)}
        data, centre = (published["x"], published["y"].flatten()), published["slice_x"][[250]]
        fits = (fit(mlp(2, 50, 1, seed=seed), data, seed, **given) for seed in options.seeds)
        sds = [f"{float(posterior.predict(centre).model_std):.2f}" for posterior in fits]
        print(f"{name:16}", *sds, f"| {published['slice_sd'].flatten()[250]:.2f}")


def branin(u: Tensor) -> Tensor:
    """Branin's function on the unit square, less its minimum."""
    a, b = 15 * u[:, 0] - 5, 15 * u[:, 1]
    bowl = (b - 5.1 / (4 * math.pi**2) * a**2 + 5 / math.pi * a - 6) ** 2
    return bowl + 10 * (1 - 1 / (8 * math.pi)) * a.cos() + 10 - 0.397887


def hartmann(u: Tensor) -> Tensor:
    """Hartmann's function of six inputs, less its minimum."""
    depths = torch.tensor([1.0, 1.2, 3.0, 3.2])
    steepness = [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14]]
    steepness += [[3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
    centres = [[1312, 1696, 5569, 124, 8283, 5886], [2329, 4135, 8307, 3736, 1004, 9991]]
    centres += [[2348, 1451, 3522, 2883, 3047, 6650], [4047, 8828, 8732, 5743, 1091, 381]]
    squares = torch.tensor(steepness) * (u[:, None] - 1e-4 * torch.tensor(centres)) ** 2
    return 3.32237 - (-squares.sum(2)).exp() @ depths


def regret(function: Callable, inputs: int, first: int, steps: int, seed: int) -> list[float]:
    """After some random points and `steps` more: by expected improvement, and at random."""
    generator = torch.Generator().manual_seed(seed)
    u = torch.rand(first, inputs, generator=generator)
    at_random = torch.cat([u, torch.rand(steps, inputs, generator=generator)])
    for _ in range(steps):
        model, y = mlp(inputs, 32, 32, 1, activation=nn.Tanh, seed=seed), function(u)
        candidates = torch.rand(2_000, inputs, generator=generator)
        p = fit(model, (u, y), seed).predict(candidates)
        z, normal = (y.min() - p.mean) / p.model_std, Normal(0.0, 1.0)
        improvement = p.model_std * (z * normal.cdf(z) + normal.log_prob(z).exp())
        u = torch.cat([u, candidates[improvement.argmax()][None]])
    return [float(function(each).min()) for each in (u, at_random)]


def optimisation(options: argparse.Namespace) -> None:
    print("Median regret: the default as a surrogate; random search")
    for function, *sizes in ((branin, 2, 5, 20), (hartmann, 6, 10, 30)):
        regrets = [regret(function, *sizes, seed) for seed in options.seeds]
        print(f"{function.__name__:10}", *np.median(regrets, 0).round(3), sep=" | ", flush=True)


def images(options: argparse.Namespace) -> None:
    print("MNIST's test NLL, AUROC against Fashion-MNIST, and seconds: the default; mean-field")
    folder = options.data / "MNIST"
    training, test = read_mnist(folder, "train"), read_mnist(folder, "t10k")
    unfamiliar = read_mnist(options.fashion or options.data / "fashion-mnist", "t10k")[0]
    for family in (None, "gaussian"):
        found = []
        for seed in options.seeds:
            torch.manual_seed(seed)
            start = time.process_time()
            posterior = fit(network(), training, seed, family=family)
            seconds = time.process_time() - start
            entropy = torch.cat([posterior.predict(x).entropy for x in (test[0], unfamiliar)])
            auroc = roc_auc_score(np.arange(len(entropy)) >= len(test[0]), entropy)
            found.append((posterior.evaluate(test)["nll"], auroc, seconds))
        print("{:.4f}, {:.3f}, {:.1f}".format(*np.mean(found, 0)), flush=True)


def main() -> None:
    parts = {f.__name__: f for f in (numbers, labels, gaps, random, hmc, optimisation, images)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", default=[*parts])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--fashion", type=Path)
    parser.add_argument("--seeds", type=lambda count: range(int(count)), default=range(3))
    parser.add_argument("--sets", nargs="+", default=UCI, help="for gaps and random")
    parser.add_argument("--peers", action="store_true")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
