"""PAC-Bayes certificates: how tight they are on MNIST, and how often they fail on a known risk.

python experiments/certificates.py mnist --data FOLDER [--network dense conv]
python experiments/certificates.py failures [--repeats 200]
"""

import argparse
import time
from pathlib import Path

import torch
from images import mlp, mnist
from torch import Tensor, nn

import priorwise as pw

FLIPPED = 0.1


def conv() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def on_mnist(options: argparse.Namespace) -> None:
    training, (x, y) = mnist(options.data)
    for name in options.network:
        torch.manual_seed(0)
        model, start = {"dense": mlp, "conv": conv}[name](), time.process_time()
        certificate = pw.certify(model, training, epochs=options.epochs, progress=False)
        print(f"{name}: {time.process_time() - start:.0f} CPU seconds\n{certificate}")
        wrong = certificate.posterior.predict(x).outputs.argmax(-1) != y
        print(f"A draw's error rate on the test set is {wrong.float().mean():.2%}.\n")


def true_risk(weights: Tensor) -> float:
    """Of sign(w . x), for standard normal x and a label that is x[0]'s sign, sometimes flipped."""
    disagreement = torch.arccos(weights[:, 0] / weights.norm(dim=1)) / torch.pi
    return FLIPPED + (1 - 2 * FLIPPED) * float(disagreement.mean())


def failures(options: argparse.Namespace) -> None:
    found = []
    for seed in range(options.repeats):
        torch.manual_seed(seed)
        x = torch.randn(400, 10)
        y = (x[:, 0] > 0) ^ (torch.rand(400) < FLIPPED)
        certificate = pw.certify(
            nn.Linear(10, 1, bias=False),
            (x, y.float()),
            loss=pw.losses.Bernoulli(),
            prior_share=0.25,
            epochs=100,
            seed=seed,
            progress=False,
        )
        of_draw = true_risk(certificate.posterior.sample(10_000, seed=0)["weight"][:, 0])
        of_mean = true_risk(certificate.prior.mean["weight"])
        found.append([[certificate.bound, of_draw], [certificate.held_out_bound, of_mean]])
    for name, (bounds, risks) in zip(
        ("PAC-Bayes", "held-out"), torch.tensor(found).permute(1, 2, 0), strict=True
    ):
        print(
            f"{name}: {int((risks > bounds).sum())} of {len(bounds)} fail. "
            f"Mean bound {bounds.mean():.3f}, mean true risk {risks.mean():.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("experiment", choices=["mnist", "failures"])
    parser.add_argument("--data", type=Path)
    parser.add_argument(
        "--network", nargs="+", choices=["dense", "conv"], default=["dense", "conv"]
    )
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--repeats", type=int, default=200)
    options = parser.parse_args()
    (on_mnist if options.experiment == "mnist" else failures)(options)


if __name__ == "__main__":
    main()
