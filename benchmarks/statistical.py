"""Seconds to fit posteriordb's models, beside NumPyro's NUTS and nutpie, with the errors reached.

    python benchmarks/statistical.py --data DIR [--python PEERS_PYTHON] [--models kidiq ...]

Each sampler runs in a new process. *Cold* is all that process's time to its first posterior, with
imports and compilation, and *warm* that of a second fit. priorwise has its defaults, and the peers
take one chain of 1,000 draws after their default warm-up. The errors are the worst of a mean, in
sds, and of an sd. experiments/posteriordb_models.py says what DIR holds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "experiments"))


def ours(folder, name):
    from posteriordb_models import build

    import priorwise as pw

    model, data = build(folder, name)

    def fit(seed):
        posterior = pw.fit(model, data, seed=seed, progress=False)
        return posterior.mean, posterior.std

    return fit


def arrays(folder, name):
    import numpy as np

    (path,) = Path(folder).glob(f"{name}*/data.json")
    return {key: np.array(value, float) for key, value in json.loads(path.read_text()).items()}


def moments(draws):
    return {n: d.mean(0) for n, d in draws.items()}, {n: d.std(0) for n, d in draws.items()}


def numpyro_nuts(folder, name):
    import jax
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as dist
    from numpyro import sample

    numpyro.enable_x64()
    d = arrays(folder, name)

    def flat(name, support=dist.constraints.real, shape=()):
        return sample(name, dist.ImproperUniform(support, (), shape))

    def kidiq():
        beta, sigma = flat("beta", shape=(2,)), sample("sigma", dist.HalfCauchy(2.5))
        sample("y", dist.Normal(beta[0] + beta[1] * d["mom_iq"], sigma), obs=d["kid_score"])

    def kilpisjarvi():
        alpha = sample("alpha", dist.Normal(d["pmualpha"], d["psalpha"]))
        beta = sample("beta", dist.Normal(d["pmubeta"], d["psbeta"]))
        sigma = flat("sigma", dist.constraints.positive)
        sample("y", dist.Normal(alpha + beta * d["x"], sigma), obs=d["y"])

    def sblrc():
        beta = sample("beta", dist.Normal(0, 10).expand([5]))
        sample("y", dist.Normal(d["X"] @ beta, sample("sigma", dist.HalfNormal(10))), obs=d["y"])

    def eight_schools():
        mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
        theta = numpyro.deterministic("theta", mu + tau * sample("z", dist.Normal().expand([8])))
        sample("y", dist.Normal(theta, d["sigma"]), obs=d["y"])

    def garch():
        mu, alpha0 = flat("mu"), flat("alpha0", dist.constraints.positive)
        alpha1 = sample("alpha1", dist.Beta(1, 2))
        beta1 = sample("beta1", dist.Uniform(0, 1 - alpha1))
        first, shocks = d["sigma1"] ** 2, alpha0 + alpha1 * (d["y"][:-1] - mu) ** 2
        _, later = jax.lax.scan(lambda last, shock: (shock + beta1 * last,) * 2, first, shocks)
        sample("y", dist.Normal(mu, jnp.sqrt(jnp.append(first, later))), obs=d["y"])

    def gp_pois_regr():
        rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
        kernel = alpha**2 * jnp.exp(-((d["x"][:, None] - d["x"]) ** 2) / (2 * rho**2))
        root = jnp.linalg.cholesky(kernel + 1e-10 * jnp.eye(11))
        f = numpyro.deterministic("f", root @ sample("z", dist.Normal().expand([11])))
        sample("y", dist.Poisson(jnp.exp(f)), obs=d["k"].astype(int))

    kernel = numpyro.infer.NUTS(locals()[name])
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=1000, progress_bar=False)

    def fit(seed):
        mcmc.run(jax.random.PRNGKey(seed))
        return moments(jax.device_get(mcmc.get_samples()))

    return fit


def nutpie_nuts(folder, name):
    import nutpie
    import pymc as pm

    d = arrays(folder, name)
    with pm.Model() as model:
        if name == "kidiq":
            beta, y = pm.Flat("beta", shape=2), d["kid_score"]
            mean, sigma = beta[0] + beta[1] * d["mom_iq"], pm.HalfCauchy("sigma", 2.5)
        elif name == "kilpisjarvi":
            mean = pm.Normal("alpha", d["pmualpha"], d["psalpha"])
            mean += pm.Normal("beta", d["pmubeta"], d["psbeta"]) * d["x"]
            sigma, y = pm.HalfFlat("sigma"), d["y"]
        elif name == "sblrc":
            mean = pm.math.dot(d["X"], pm.Normal("beta", 0, 10, shape=5))
            sigma, y = pm.HalfNormal("sigma", 10), d["y"]
        elif name == "eight_schools":
            spread = pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
            mean = pm.Deterministic("theta", pm.Normal("mu", 0, 5) + spread)
            sigma, y = d["sigma"], d["y"]
        else:
            sys.exit("not written for PyMC")
        pm.Normal("y", mean, sigma, observed=y)
    compiled = nutpie.compile_pymc_model(model)

    def fit(seed):
        trace = nutpie.sample(compiled, draws=1000, chains=1, seed=seed, progress_bar=False)
        return moments({n: each.to_numpy()[0] for n, each in trace.posterior.data_vars.items()})

    return fit


SAMPLERS = {"priorwise": ours, "numpyro": numpyro_nuts, "nutpie": nutpie_nuts}


def measure(sampler, folder, name, began):
    def cpu():
        return sum(os.times()[:4])  # with any compiler that it has run

    fit = SAMPLERS[sampler](folder, name)
    found = [{key: value.tolist() for key, value in each.items()} for each in fit(1)]
    cold, between = (cpu(), time.time() - began), time.time()
    fit(2)
    print(json.dumps([*cold, cpu() - cold[0], time.time() - between, found]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("--python", default=sys.executable, help="one that has the peers")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--samplers", nargs="+", default=[*SAMPLERS], choices=SAMPLERS)
    parser.add_argument("--began", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.began:
        measure(args.samplers[0], args.data, args.models[0], args.began)
        return
    from posteriordb_models import MODELS, errors

    print("model, sampler, cold CPU, cold wall, warm CPU, warm wall, mean error, sd error")
    for name in args.models or MODELS:
        for sampler in args.samplers:
            command = [sys.executable if sampler == "priorwise" else args.python, __file__]
            command += ["--data", args.data, "--models", name, "--samplers", sampler]
            command += ["--began", str(time.time())]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                print(name, sampler, done.stderr.strip().splitlines()[-1], sep=", ")
                continue
            *times, found = json.loads(done.stdout.splitlines()[-1])
            figures = [*times, *errors(args.data, name, *found)]
            print(name, sampler, *(f"{figure:.2f}" for figure in figures), sep=", ", flush=True)


if __name__ == "__main__":
    main()
