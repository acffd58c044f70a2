"""Figure 1 of Wolinski et al.: test NLL at the best validation epoch, against the factor.

    python experiments/figure_1.py mnist --data DIR --out results
    python experiments/figure_1.py lenet --data CIFAR --out results --device cuda
    python experiments/figure_1.py vgg13 --data CIFAR --out results --device cuda

The splits, Adam's constant step and the epochs are the paper's. It leaves the rest open, so these
are choices made here: standardised pixels, batches of 128, the last training rows for validation, a
starting sd of 0.1 / sqrt(fan-in), predictions from 32 draws, and the VGG13 of images.py, which also
says what --data is. The same command resumes an unfinished run from --out.

The curves, for a factor f:
  tempered    f * KL(q, N(0, 1 / fan-in)), which Section 6.3 trains with
  rescaled    KL(q, N(0, 1 / (f * fan-in))), which Section 6.2 derives
  isotropic   f * KL(q, N(0, 1)), for Section 6.4's question about cold posteriors
"""

import argparse
from pathlib import Path

import images
import torch
from torch import nn
from torch.distributions import Normal

import priorwise as pw
from priorwise.plots import plot_sweep

# The network, its data, the validation rows, Adam's step and the epochs.
SETUPS = {
    "mnist": (
        images.mlp,
        lambda folder: images.standardised(*images.mnist(folder)),
        6_000,
        1e-3,
        200,
    ),
    "lenet": (images.lenet, images.cifar, 5_000, 1e-3, 400),
    "vgg13": (images.vgg13, images.cifar, 5_000, 1e-4, 600),
}
FACTORS = [0.001, 0.01, 0.03, 0.1, 0.2, 0.5, 1.0, 3.0]
CURVES = ["tempered", "rescaled", "isotropic"]


def starting_sds(model: nn.Module) -> dict[str, float]:
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d))
    return {name: 0.1 * layer.weight[0].numel() ** -0.5 for name, layer in layers}


def objective(curve: str, factors: list[float]) -> dict:
    if curve == "rescaled":
        return {"factors": [1.0], "prior_scales": [factor**-0.5 for factor in factors]}
    prior = pw.FanIn() if curve == "tempered" else Normal(0.0, 1.0)
    return {"factors": factors, "penalty": pw.KL(prior)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("setup", choices=SETUPS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--curves", nargs="+", choices=CURVES, default=CURVES)
    parser.add_argument("--factors", type=float, nargs="+", default=FACTORS)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--rows", type=int, help="use at most so many rows of each split")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    build, read, held_out, lr, epochs = SETUPS[options.setup]
    (x, y), test = read(options.data)
    splits = (x[:-held_out], y[:-held_out]), (x[-held_out:], y[-held_out:]), test
    training, validation, test = (tuple(t[: options.rows] for t in split) for split in splits)
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"| Factor | {' | '.join(f'{f:g}' for f in options.factors)} |")
    print("|---" * (len(options.factors) + 1) + "|")
    curves, heuristics = {}, []
    for curve in options.curves:
        torch.manual_seed(options.seed)
        model = build().to(options.device)
        swept = pw.sweep(
            model,
            training,
            **objective(curve, options.factors),
            validation=validation,
            epochs=options.epochs or epochs,
            lr=lr,
            schedule="constant",
            init_sigma=starting_sds(model),
            seed=options.seed,
            checkpoint=options.out / f"{options.setup}-{curve}-{options.seed}.checkpoint",
            resume=True,
        )
        curves[curve] = options.factors, swept.scores(test)
        heuristics += [swept.heuristic] * (curve == "tempered")
        print(f"| {curve} | {' | '.join(f'{nll:.3f}' for nll in curves[curve][1])} |", flush=True)
    figure = plot_sweep(curves, next(iter(heuristics), None), ylabel="test NLL")
    figure.savefig(options.out / f"{options.setup}.png", dpi=150)


if __name__ == "__main__":
    main()
