"""A loss with two minima: an ensemble depends on its start, and a regularised one does not.

    python examples/two_wells.py [--out two_wells.png]

The loss is the first toy of Wild, Ghalebikesabi, Sejdinovic and Knoblauch (2023).
"""

import argparse
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import priorwise as pw

PARTICLES = 1_000
PRIOR = torch.distributions.Normal(0.0, 1.0)
STARTS = {"start at N(0, 1)": (0.0, 1.0), "start at N(1.5, 0.6²)": (1.5, 0.6)}


def loss(t: Any, target: Any = None) -> Any:
    return 1.5 * (t**4 / 4 + t**3 / 3 - t**2) - 3 / 8


def exact_density(t: np.ndarray, repulsion: float) -> np.ndarray:
    """The minimiser over all distributions, as the fixed point of its first-order condition."""
    spacing, kernel = t[1] - t[0], np.exp(-((t[:, None] - t) ** 2) / 2)
    density = prior = np.exp(-(t**2) / 2) / np.sqrt(2 * np.pi)
    for _ in range(100):
        new = prior * np.exp(-loss(t) - repulsion * spacing * kernel @ (density - prior))
        density = (density + new / (new.sum() * spacing)) / 2
    return density


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="two_wells.png")
    options = parser.parse_args()
    methods: dict[str, tuple[dict[str, Any], float | None]] = {
        "Deep ensemble: factor=0": ({"factor": 0}, None),
        "Langevin: KL": ({"penalty": pw.KL(PRIOR)}, 0.0),
        "Repulsive: KL + MMD": ({"penalty": pw.KL(PRIOR) + pw.MMD(PRIOR)}, 1.0),
    }
    torch.manual_seed(0)
    model, one_row = pw.Model(lambda x, t: t, t=0.0), (torch.zeros(1), torch.zeros(1))
    figure, grid = Figure(figsize=(10, 3.2), layout="constrained"), np.linspace(-5, 5, 501)
    panels = figure.subplots(1, 3)
    for axes, (name, (choices, repulsion)) in zip(panels, methods.items(), strict=True):
        for label, (centre, spread) in STARTS.items():
            start = {"t": centre + spread * torch.randn(PARTICLES)}
            family = pw.Particles(PARTICLES)
            posterior = pw.fit(model, one_row, loss=loss, family=family, start=start, **choices)
            t = posterior.particles["t"]
            axes.hist(t, np.arange(-3.1, 2.2, 0.2), density=True, alpha=0.55, label=label)
            print(f"{name:<24} {label:<22} P(t < 0) = {(t < 0).float().mean():.2f}")
        if repulsion is not None:
            axes.plot(grid, exact_density(grid, repulsion), "k", label="exact minimiser")
        axes.set(title=name, xlabel="t", xlim=(-3.2, 2.2))
    panels[0].set_ylabel("density")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
