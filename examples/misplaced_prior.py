"""Which divergences keep the posterior near the data when the prior is in the wrong place.

    python examples/misplaced_prior.py [figure.png]

Ten observations with noise sd 1 have mean 0. The prior on their mean is N(m, 0.5**2), for each m
from 0 to 6. One fit covers every m, with a copy of the parameter and of the data for each.
"""

import argparse

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch.distributions import Normal

import priorwise as pw

ROWS, PRIOR_SD = 10, 0.5
PLACES = torch.linspace(0, 6, 25)
DATA_SD = ROWS**-0.5


def divergences(prior: Normal) -> dict[str, pw.Penalty]:
    return {
        "KL": pw.KL(prior),
        "Fisher": pw.Fisher(prior),
        "Gamma 1.5": pw.Gamma(prior, gamma=1.5),
        "Wasserstein": pw.Wasserstein(prior),
        "Renyi 2": pw.Renyi(prior, alpha=2),
        "Reverse KL": pw.ReverseKL(prior),
        "Renyi 0.5": pw.Renyi(prior, alpha=0.5),
        "Alpha 0.5": pw.Alpha(prior, alpha=0.5),
        "MMD": pw.MMD(prior),
        "Beta 1.5": pw.Beta(prior, beta=1.5),
    }


def posteriors() -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """By divergence, the posterior's mean and sd for each place of the prior."""
    y = torch.randn(ROWS, 1, generator=torch.Generator().manual_seed(0))
    data = torch.zeros(ROWS, 1), (y - y.mean()).expand(-1, len(PLACES))
    model = pw.Model(lambda x, mean: x + mean, mean=torch.zeros_like(PLACES))
    options = {"loss": pw.losses.Gaussian(noise=1.0), "init_sigma": DATA_SD, "epochs": 1000}
    found = {}
    for name, penalty in divergences(Normal(PLACES, PRIOR_SD)).items():
        posterior = pw.fit(model, data, penalty=penalty, seed=0, progress=False, **options)
        found[name] = posterior.mean["mean"], posterior.std["mean"]
    return found


def draw(found: dict[str, tuple[torch.Tensor, torch.Tensor]]) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    order = sorted(found, key=lambda name: float(found[name][0][-1]))
    for row, name in enumerate(order):
        mean, sd = found[name]
        colour = "black" if name == "KL" else colormaps["tab10"](row)
        left.plot(PLACES, mean, color=colour, linewidth=2.5 if name == "KL" else 1.5)
        right.errorbar(mean[-1], row, xerr=2 * sd[-1], fmt="o", color=colour, capsize=3)
    left.set(xlabel="Prior mean", ylabel="Posterior mean", title="The data have mean 0")
    for centre, sd, label in ((0, DATA_SD, "data"), (float(PLACES[-1]), PRIOR_SD, "prior")):
        right.axvspan(centre - 2 * sd, centre + 2 * sd, color="0.9", zorder=0)
        right.text(centre, len(order) - 0.4, label, ha="center")
    right.set_yticks(range(len(order)), order)
    right.set(xlabel="Posterior mean and two sds", title=f"With the prior at {PLACES[-1]:g}")
    right.set_ylim(-0.6, len(order) + 0.2)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", nargs="?", default="misplaced_prior.png")
    path = parser.parse_args().figure
    found = posteriors()
    print(f"The data alone give 0.000 (sd {DATA_SD:.3f}). With the prior at {PLACES[-1]:g}:")
    for name, (mean, sd) in found.items():
        print(f"  {name:<12} {mean[-1]:6.3f} (sd {sd[-1]:.3f})")
    draw(found).savefig(path, dpi=90)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
