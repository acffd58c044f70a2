"""Draws the README's picture, docs/images/bands.png: python examples/readme_picture.py"""

from pathlib import Path

import torch

import priorwise as pw
from priorwise.plots import plot_bands

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "bands.png"

torch.manual_seed(0)
x = torch.cat([torch.linspace(-2, -0.5, 20), torch.linspace(0.5, 2, 20)])[:, None]
y = torch.tanh(2 * x) / 2 + 0.1 * torch.randn(40, 1)
model = torch.nn.Sequential(torch.nn.Linear(1, 100), torch.nn.ReLU(), torch.nn.Linear(100, 1))
posterior = pw.fit(model, (x, y))
grid = torch.linspace(-6, 6, 200)[:, None]
plot_bands(posterior.predict(grid, samples=256), grid, points=(x, y)).savefig(PICTURE)
