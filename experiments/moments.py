"""Moment propagation against 32 draws: why priorwise predicts by sampling.

    python experiments/moments.py --data DIR

Each unit's mean and variance go through the layers in closed form, as if the units were independent
Gaussians. The output's moments are exact for one hidden layer, and for no more. Errors are root
mean squares over the test rows, against 4,096 draws; those of 32 draws are means over five seeds.

DIR holds MNIST as for compression.py and concrete.csv as for outliers.py, at any depth.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from images import mlp, mnist
from outliers import standard_splits
from torch import Tensor, nn

import priorwise as pw
from priorwise.posterior.prediction import Prediction, prediction

DRAWS, MANY_DRAWS, NODES = 32, 4096, 256


@torch.no_grad()
def by_moments(posterior: pw.Posterior, x: Tensor) -> Prediction:
    mean, variance = x, torch.zeros_like(x)
    for name, layer in posterior.mean_model().named_children():
        if isinstance(layer, nn.Linear):
            weight, bias = (posterior.std[f"{name}.{role}"] ** 2 for role in ("weight", "bias"))
            variance = (mean**2 + variance) @ weight.T + bias + variance @ layer.weight.T**2
            mean = layer(mean)
        else:  # ReLU
            score = mean / variance.sqrt()
            active = torch.special.ndtr(score)
            edge = (variance / (2 * math.pi)).sqrt() * (-(score**2) / 2).exp()
            square = (mean**2 + variance) * active + mean * edge
            mean = mean * active + edge
            variance = (square - mean**2).clamp(min=0)
    levels = torch.quasirandom.SobolEngine(mean.shape[1]).draw(NODES) + 0.5 / NODES
    outputs = mean + variance.sqrt() * torch.special.ndtri(levels)[:, None]
    return prediction(outputs, posterior.loss, posterior.learned, 1)


def errors(own: Prediction, exact: Prediction, y: Tensor) -> list[float]:
    def rms(values: Tensor) -> float:
        return float(values.square().mean().sqrt())

    ends = math.nan
    if y.is_floating_point():
        ends = rms((torch.stack(own.interval()) - torch.stack(exact.interval())) / exact.std)
    return [
        float((exact.log_prob(y) - own.log_prob(y)).mean()),
        rms(own.mean - exact.mean),
        rms(own.model_std - exact.model_std) / rms(exact.model_std),
        rms(own.model_std) / rms(exact.model_std),
        ends,
    ]


def saving(posterior: pw.Posterior) -> float:
    """In multiplications. Mirrored draws share their first product, and inputs have no variance."""
    first, *rest = (mean.numel() for mean in posterior.mean.values() if mean.ndim == 2)
    return ((DRAWS / 2 + 1) * first + DRAWS * sum(rest)) / (2 * first + 3 * sum(rest))


def fits(folder: Path) -> Iterator[tuple[str, pw.Posterior, Tensor, Tensor]]:
    training, (x, y) = mnist(folder)
    torch.manual_seed(0)
    yield "MNIST, 200-100", pw.fit(mlp(), training, epochs=20, seed=0), x[:3000], y[:3000]
    rows = np.loadtxt(next(folder.rglob("concrete.csv")), delimiter=",", skiprows=1)
    train, test = next(standard_splits(len(rows), 1))
    scaled = torch.tensor((rows - rows[train].mean(0)) / rows[train].std(0)).float()
    x, y = scaled[:, :-1], scaled[:, -1]
    for depth in 1, 2, 4:
        torch.manual_seed(0)
        model = nn.Sequential()
        for inputs in [x.shape[1]] + [50] * (depth - 1):
            model.extend([nn.Linear(inputs, 50), nn.ReLU()])
        posterior = pw.fit(model.append(nn.Linear(50, 1)), (x[train], y[train]), seed=0)
        yield f"Concrete, {depth} x 50", posterior, x[test], y[test]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    print("Each cell: moments / 32 draws")
    print("| Network | Saving | NLL added | Mean | `model_std` | Its size | Interval ends |")
    for name, posterior, x, y in fits(parser.parse_args().data):
        outputs = posterior.predict(x, MANY_DRAWS, seed=5).outputs
        exact = prediction(outputs, posterior.loss, posterior.learned, 1)
        drawn = [errors(posterior.predict(x, DRAWS, seed=seed), exact, y) for seed in range(5)]
        pairs = zip(errors(by_moments(posterior, x), exact, y), np.mean(drawn, 0), strict=True)
        cells = " | ".join(f"{moments:.4f} / {draws:.4f}" for moments, draws in pairs)
        print(f"| {name} | {saving(posterior):.1f}x | {cells} |", flush=True)


if __name__ == "__main__":
    main()
