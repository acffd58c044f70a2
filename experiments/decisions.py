"""Function priors beside exact Gaussian processes, refits from a posterior, and optimisation.

python experiments/decisions.py periodic table refits branin [--seeds 3]
"""

import argparse
import math
import statistics
import time

import torch
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from torch import nn

import priorwise as pw
from priorwise.objective.priors import GaussianProcess


def network(inputs, width=50, activation=nn.Tanh):
    hidden = nn.Linear(inputs, width), activation(), nn.Linear(width, width), activation()
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def timed_fit(*arguments, **options):
    start = time.process_time()
    return pw.fit(*arguments, progress=False, **options), time.process_time() - start


def periodic(seed):
    """Four cycles of a sine with noise 0.1, and predictions for the next one and a half."""
    x, future = 4 * torch.rand(60, 1), torch.linspace(4, 5.5, 100)[:, None]
    y = torch.sin(2 * math.pi * x[:, 0]) + 0.1 * torch.randn(60)
    exact = GaussianProcessRegressor(kernels.ExpSineSquared(1, 1), alpha=0.01, optimizer=None)
    mean, sd = map(torch.from_numpy, exact.fit(x, y).predict(future, return_std=True))
    process = GaussianProcess("periodic", period=1, length_scale=1, amplitude=1, mean=0)
    options = {"loss": pw.losses.Gaussian(0.1), "penalty": pw.FunctionKL(process), "seed": seed}
    for activation in (nn.Tanh, nn.ReLU):
        posterior, seconds = timed_fit(network(1, 50, activation), (x, y), **options)
        found = posterior.predict(future)
        ratios = found.model_std / sd
        yield (
            f"{activation.__name__}: rms error of the mean "
            f"{(found.mean - mean).square().mean().sqrt():.3f} beside an exact sd of "
            f"{sd.mean():.3f}; sd {ratios.min():.2f} to {ratios.max():.2f} times it; "
            f"{seconds:.0f} s"
        )


def table(seed):
    """The diabetes data in their own units, with every setting left to the evidence."""
    x, y = map(torch.from_numpy, load_diabetes(return_X_y=True, scaled=False))
    train, test = torch.randperm(len(x)).tensor_split([100])
    for name, penalty in (("FunctionKL", pw.FunctionKL(GaussianProcess())), ("default", None)):
        model = network(10, 32)
        posterior, seconds = timed_fit(model, (x[train], y[train]), penalty=penalty, seed=seed)
        yield f"{name}: {_scores(posterior, (x[test], y[test]))}; {seconds:.0f} s"


def refits(seed):
    """Twenty refits with one new row each, from 30 noisy rows of 10 inputs."""
    x = torch.randn(2_050, 10)
    y = x[:, 0].sin() + x[:, 1] / 2 + torch.randn(2_050) / 2
    model, test, times = network(10, 32, nn.ReLU), (x[50:], y[50:]), []
    posterior = pw.fit(model, (x[:30], y[:30]), seed=seed, progress=False)
    for rows in range(31, 51):
        posterior, seconds = timed_fit(posterior, (x[:rows], y[:rows]), seed=seed + rows)
        times.append(seconds)
    yield f"warm: {_scores(posterior, test)}; {statistics.mean(times):.1f} s each"
    posterior, seconds = timed_fit(model, (x[:50], y[:50]), seed=seed)
    yield f"cold: {_scores(posterior, test)}; {seconds:.1f} s"


def branin(seed):
    """Five random points, and then twenty by expected improvement among 2,000 candidates."""

    def function(x):
        a, b = x.T
        bowl = (b - 5.1 * a**2 / (4 * math.pi**2) + 5 * a / math.pi - 6) ** 2
        return bowl + 10 * (1 - 1 / (8 * math.pi)) * a.cos() + 10

    low, high = torch.tensor([-5.0, 0.0]), torch.tensor([10.0, 15.0])
    x, posterior = low.lerp(high, torch.rand(5, 2)), network(2, 16)
    penalty = pw.FunctionKL(GaussianProcess("matern"), context=(low, high))
    for _ in range(20):
        posterior = pw.fit(posterior, (x, function(x)), penalty=penalty, epochs=200, progress=False)
        candidates = low.lerp(high, torch.rand(2_000, 2))
        found = posterior.predict(candidates)
        z = (function(x).min() - found.mean) / found.model_std
        gains = found.model_std * (z * torch.special.ndtr(z) + (-(z**2) / 2).exp() / math.tau**0.5)
        x = torch.cat([x, candidates[gains.argmax()][None]])
    yield f"regret {function(x).min() - 0.397887:.3f}"


def _scores(posterior, data):
    scores = posterior.evaluate(data)
    return f"NLL {scores['nll']:.3f}, coverage {scores['coverage']:.2f}"


if __name__ == "__main__":
    studies = {study.__name__: study for study in (periodic, table, refits, branin)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.studies:
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            for line in studies[name](seed):
                print(f"{name}, seed {seed}. {line}", flush=True)
