"""Particles against exact answers, NUTS and mean-field.

    python experiments/particles.py toy        # Wild et al.'s first toy, from two starts
    python experiments/particles.py schools    # eight schools (Rubin, 1981)
    python experiments/particles.py logistic   # against NumPyro: make benchmark-setup
    python experiments/particles.py uci --data DIR [--splits 5]     # DIR as for outliers.py

Every fit takes priorwise's default settings. The breast cancer data (Wolberg, Street and
Mangasarian) ship with scikit-learn. The references for eight schools are posteriordb's.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from outliers import standard_splits
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn
from torch.distributions import HalfCauchy, Normal

import priorwise as pw

STANDARD = Normal(0.0, 1.0)


def show(*cells: object) -> None:
    print(
        "|",
        *(f"{c:.3f} |" if isinstance(c, float | Tensor) else f"{c} |" for c in cells),
        flush=True,
    )


def toy(options: argparse.Namespace) -> None:
    def loss(t: Tensor, unused: Tensor) -> Tensor:
        return 1.5 * (t**4 / 4 + t**3 / 3 - t**2) - 3 / 8

    methods = {
        "ensemble": {"factor": 0},
        "Langevin": {"penalty": pw.KL(STANDARD)},
        "repulsive": {"penalty": pw.KL(STANDARD) + pw.MMD(STANDARD)},
    }
    show("Method", "Start", "Mean", "sd", "P(t < 0)")
    for name, choices in methods.items():
        for centre, spread in ((0, 1), (2, 0.3)):
            torch.manual_seed(0)
            t = pw.fit(
                pw.Model(lambda x, t: t, t=0.0),
                (torch.zeros(1), torch.zeros(1)),
                loss=loss,
                family=pw.Particles(4096),
                start={"t": centre + spread * torch.randn(4096)},
                progress=False,
                **choices,
            ).particles["t"]
            show(name, f"N({centre}, {spread}²)", t.mean(), t.std(), (t < 0).float().mean())


def compare(name: str, draws: Tensor, mean: Tensor | float, sd: Tensor | float) -> None:
    gap, ratio = (draws.mean(0) - mean) / sd, draws.std(0) / sd
    show(name, gap.abs().max(), (ratio - 1).abs().max())


def schools(options: argparse.Namespace) -> None:
    y = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
    sd = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
    model = pw.Model(
        lambda school, mu, tau, z: (mu + tau * z[school], sd[school]),
        mu=0.0,
        tau=pw.Positive(1.0),
        z=torch.zeros(8),
    )
    posterior = pw.fit(
        model,
        (torch.arange(8), y),
        loss=pw.losses.FromDistribution(
            lambda output: Normal(*output.unbind(-1), validate_args=False)
        ),
        penalty={
            "mu": pw.KL(Normal(0.0, 5.0)),
            "tau": pw.KL(HalfCauchy(5.0)),
            "z": pw.KL(STANDARD),
        },
        family=pw.Particles(1000),
        seed=options.seed,
        progress=False,
    )
    show("Parameter", "Error of the mean, in sds", "Relative error of the sd")
    compare("mu", posterior.particles["mu"], 4.41, 3.31)
    compare("tau", posterior.particles["tau"], 3.60, 3.20)
    print(posterior.diagnostics)


def logistic(options: argparse.Namespace) -> None:
    import jax
    import numpyro

    x, y = load_breast_cancer(return_X_y=True)
    x = (x - x.mean(0)) / x.std(0)

    def model() -> None:
        w = numpyro.sample("w", numpyro.distributions.Normal().expand([x.shape[1] + 1]))
        numpyro.sample("y", numpyro.distributions.Bernoulli(logits=x @ w[:-1] + w[-1]), obs=y)

    nuts = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=1000, num_samples=20_000, progress_bar=False
    )
    nuts.run(jax.random.PRNGKey(0))
    reference = torch.tensor(np.asarray(nuts.get_samples()["w"]))
    show("Batches", "Largest error of a mean, in sds", "Largest relative error of an sd")
    for batch_size in (None, 64):
        posterior = pw.fit(
            nn.Linear(x.shape[1], 1),
            (x, y),
            loss=pw.losses.Bernoulli(),
            penalty=pw.KL(STANDARD),
            family=pw.Particles(1000),
            batch_size=batch_size,
            seed=options.seed,
            progress=False,
        )
        draws = torch.cat([p.flatten(1) for p in posterior.particles.values()], 1)
        compare(f"{batch_size or 'default'}", draws, reference.mean(0), reference.std(0))
        print(posterior.diagnostics)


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
                factor = pw.fit(model, data, epochs=0, seed=seed).factor
                own = choices or {"family": "gaussian", "factor": factor}
                posterior = pw.fit(model, data, seed=seed, progress=False, **own)
                nll, rmse, coverage = posterior.evaluate((x[test], y[test])).values()
                results.append([nll + math.log(scale[-1]), rmse * scale[-1], coverage])
            show(name, method, *np.mean(results, 0))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    experiments = {run.__name__: run for run in (toy, schools, logistic, uci)}
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.experiment == "uci" and options.data is None:
        parser.error("uci needs --data DIR")
    experiments[options.experiment](options)


if __name__ == "__main__":
    main()
