"""`Predictive` against Bayes, by held-out NLL, where the model is wrong and where it is right.

python experiments/misspecified.py [--rows 500] [--seeds 0 1 2]

The model is always a line with Gaussian noise of a learned size.
"""

import argparse
from statistics import mean

import torch
from torch import Tensor, nn

import priorwise as pw

PROBLEMS = {
    "a curve": lambda x: x**2 + 0.2 * torch.randn_like(x),
    "two regimes": lambda x: 2 * x * torch.randn_like(x).sign() + 0.3 * torch.randn_like(x),
    "a line": lambda x: x + 0.5 * torch.randn_like(x),
}
NOISE = pw.losses.Gaussian()
METHODS = {
    "Bayes": {"loss": NOISE, "family": "gaussian"},
    "Predictive, Gaussian": {"loss": pw.losses.Predictive(NOISE), "family": "gaussian"},
    "Predictive, 32 particles": {"loss": pw.losses.Predictive(NOISE), "family": pw.Particles(32)},
}


def held_out_nll(problem: str, method: str, rows: int, seed: int) -> float:
    def sample(size: int) -> tuple[Tensor, Tensor]:
        x = torch.randn(size)
        return x[:, None], PROBLEMS[problem](x)

    torch.manual_seed(seed)
    training, test = sample(rows), sample(10_000)
    posterior = pw.fit(nn.Linear(1, 1), training, **METHODS[method], seed=seed, progress=False)
    return posterior.evaluate(test)["nll"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    for problem in PROBLEMS:
        for method in METHODS:
            nlls = [held_out_nll(problem, method, options.rows, seed) for seed in options.seeds]
            print(f"{problem:12} {method:25} {mean(nlls):.3f}", flush=True)


if __name__ == "__main__":
    main()
