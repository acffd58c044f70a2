"""A Bayesian 784-200-100-10 network on MNIST, with priorwise's defaults.

    python examples/mnist.py --data DIR [--family gaussian] [--epochs 20] [--seeds 0 1 2]

DIR holds the four files of LeCun, Cortes and Burges's MNIST, gzipped or not, at any depth.
`torchvision.datasets.MNIST(DIR, download=True)` fetches them.
"""

import argparse
import gzip
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import priorwise as pw

TRAINING_ROWS = 54_000  # the other 6,000 are for validation


def read_idx(folder: Path, name: str, header: int) -> np.ndarray:
    for path in sorted(folder.rglob(f"{name}*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return np.frombuffer(content, np.uint8, offset=header)
    raise SystemExit(f"{folder} holds no {name}. Give the folder with MNIST's four files.")


def read_mnist(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    """The "train" or "t10k" images, with pixels from 0 to 1, and their labels."""
    images = read_idx(folder, f"{part}-images-idx3-ubyte", 16).reshape(-1, 784)
    labels = read_idx(folder, f"{part}-labels-idx1-ubyte", 8)
    return torch.tensor(images) / 255, torch.tensor(labels).long()


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 100), nn.ReLU(), nn.Linear(100, 10)
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--family", help="by default, fit chooses")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    x, y = read_mnist(options.data, "train")
    training = x[:TRAINING_ROWS], y[:TRAINING_ROWS]
    validation = x[TRAINING_ROWS:], y[TRAINING_ROWS:]
    test = read_mnist(options.data, "t10k")
    losses = []
    for seed in options.seeds:
        torch.manual_seed(seed)
        model, start = network().to(options.device), time.perf_counter()
        posterior = pw.fit(
            model,
            training,
            validation=validation,
            family=options.family,
            epochs=options.epochs,
            seed=seed,
        )
        seconds, metrics = time.perf_counter() - start, posterior.evaluate(test)
        losses.append(metrics["nll"])
        shown = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        print(f"{posterior}\n\nseed {seed}, fitted in {seconds:.1f} s. Test {shown}\n")
    print(f"Mean test NLL over {len(losses)} seeds: {statistics.mean(losses):.4f}")


if __name__ == "__main__":
    main()
