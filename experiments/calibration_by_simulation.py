"""Simulation-based calibration (Talts et al., 2018) of a model with correlated varying slopes.

    python experiments/calibration_by_simulation.py [--trials 100]
    python experiments/calibration_by_simulation.py --numpyro [--python PEERS_PYTHON]

Each trial draws parameters from the prior and data from the model, and fits them. The truth's
quantile among the draws must be uniform over the trials. With --numpyro, one data set is instead
fitted by NumPyro's NUTS too, and the moments are compared.
"""

import argparse
import json
import subprocess
import sys

GROUPS, ROWS = 8, 48


def simulated(seed):
    """The model, data from its prior, and the parameters that made them."""
    import torch
    from torch.distributions import HalfNormal, LKJCholesky, LogNormal, MultivariateNormal, Normal

    import priorwise as pw

    def likelihood(group, x, effects, noise):
        return Normal(effects[group, 0] + effects[group, 1] * x, noise)

    def population(mean, scales, corr):
        return MultivariateNormal(mean, scale_tril=scales[:, None] * corr).expand([GROUPS])

    torch.manual_seed(seed)
    priors = {
        "mean": Normal(0.0, 2.0).expand([2]),
        "scales": HalfNormal(1.0).expand([2]),
        "corr": LKJCholesky(2, 2.0),
        "noise": LogNormal(0.0, 0.5),
    }
    truth = {name: prior.sample() for name, prior in priors.items()}
    truth["effects"] = population(truth["mean"], truth["scales"], truth["corr"]).sample()
    inputs = torch.arange(ROWS) % GROUPS, torch.randn(ROWS)
    y = likelihood(*inputs, truth["effects"], truth["noise"]).sample()
    return pw.Model(likelihood, effects=population, **priors), (*inputs, y), truth


def calibrate(trials):
    import torch
    from scipy import stats

    import priorwise as pw

    levels, unconverged = {}, 0
    for seed in range(trials):
        model, data, truth = simulated(seed)
        posterior = pw.fit(model, data, seed=seed, progress=False)
        unconverged += not posterior.diagnostics.mixed
        for name, draws in posterior.sample(2_000, seed=0).items():
            below = (draws < truth[name]).double().mean(0)
            below = below[1, :1] if name == "corr" else below.flatten()[:2]
            levels.setdefault(name, []).append(below)
    print(f"{unconverged} of {trials} fits did not converge")
    for name, each in levels.items():
        for index, column in enumerate(torch.stack(each).T):
            covered = ((column > 0.05) & (column < 0.95)).double().mean()
            p_value = stats.kstest(column, "uniform").pvalue
            print(f"{name}[{index}]: uniform with p = {p_value:.2f}, 90% covers {covered:.2f}")


def run_numpyro():
    """Reads the data on standard input, and prints each parameter's mean and sd."""
    import jax
    import numpy as np
    import numpyro
    from numpyro import distributions as dist
    from numpyro import sample

    group, x, y = map(np.array, json.load(sys.stdin))

    def model():
        mean = sample("mean", dist.Normal(0, 2).expand([2]))
        scales = sample("scales", dist.HalfNormal(1).expand([2]))
        root = scales[:, None] * sample("corr", dist.LKJCholesky(2, 2.0))
        z = sample("z", dist.Normal().expand([GROUPS, 2]))
        effects = numpyro.deterministic("effects", mean + z @ root.T)
        centre = effects[group, 0] + effects[group, 1] * x
        sample("y", dist.Normal(centre, sample("noise", dist.LogNormal(0, 0.5))), obs=y)

    kernel = numpyro.infer.NUTS(model, target_accept_prob=0.9)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=1_000, num_samples=20_000, progress_bar=False)
    mcmc.run(jax.random.PRNGKey(0))
    draws = jax.device_get(mcmc.get_samples())
    print(json.dumps({n: [d.mean(0).tolist(), d.std(0).tolist()] for n, d in draws.items()}))


def compare(python):
    import torch

    import priorwise as pw

    model, data, _ = simulated(0)
    posterior = pw.fit(model, data, seed=0, progress=False)
    text = json.dumps([tensor.tolist() for tensor in data])
    output = subprocess.check_output([python, __file__, "--as-peer"], input=text, text=True)
    found = json.loads(output)
    for name in posterior.mean:
        mean, sd = map(torch.tensor, found[name])
        varies = sd > 1e-4
        gap = ((posterior.mean[name] - mean) / sd)[varies].abs().max()
        ratio = (posterior.std[name] / sd - 1)[varies].abs().max()
        print(f"{name}: means differ by {gap:.3f} sd at most, and sds by {ratio:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--numpyro", action="store_true")
    parser.add_argument("--python", default=sys.executable, help="one that has NumPyro")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        run_numpyro()
    elif args.numpyro:
        compare(args.python)
    else:
        calibrate(args.trials)
