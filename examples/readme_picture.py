"""Draws the README's picture, docs/images/bands.png: python examples/readme_picture.py"""

from pathlib import Path

import torch
from torch import nn

import priorwise as pw
from priorwise.plots import plot_bands

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "bands.png"

torch.manual_seed(0)
x = torch.cat([torch.linspace(-3, -1, 30), torch.linspace(1, 3, 30)])[:, None]
y = (2 * x).sin() + 0.1 * torch.randn(60, 1)
model = nn.Sequential(nn.Linear(1, 50), nn.Tanh(), nn.Linear(50, 1))
posterior = pw.fit(model, (x, y))

grid = torch.linspace(-3.5, 3.5, 200)[:, None]
figure = plot_bands(posterior.predict(grid), grid, points=(x, y))
figure.set_size_inches(7, 3)
figure.savefig(PICTURE)
