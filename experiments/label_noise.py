"""Robust losses against wrong labels: MNIST with a fifth of its labels flipped.

    python experiments/label_noise.py --data DIR [--seeds 0 1 2] [--orders 1.5 2]

Each flipped label, in the training and validation sets alike, moves to one of the nine other
classes at random. The test labels are clean. Every loss gets the factor that `auto` starts from,
and priorwise's other defaults but for epochs=20. The best robust loss is the one with the least
error on the noisy validation labels.

DIR holds the four files of LeCun, Cortes and Burges's MNIST, as for examples/mnist.py.
"""

import argparse
import runpy
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor

import priorwise as pw
from priorwise.objective.losses import BetaRobust, Categorical, GammaRobust, Loss

MNIST = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "mnist.py"))
CLASSES = 10


def flip(labels: Tensor, share: float, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randperm(len(labels), generator=generator)[: round(share * len(labels))]
    shifts = torch.randint(1, CLASSES, rows.shape, generator=generator)
    return labels.index_put((rows,), (labels[rows] + shifts) % CLASSES)


def errors(loss: Loss, seed: int, x: Tensor, y: Tensor, test: tuple, epochs: int) -> list[float]:
    """The validation and test errors of one fit, in percent."""
    cut = MNIST["TRAINING_ROWS"]
    validation = x[cut:], y[cut:]
    factor = pw.fit(MNIST["network"](), (x[:cut], y[:cut]), epochs=0).factor
    torch.manual_seed(seed)
    posterior = pw.fit(
        MNIST["network"](),
        (x[:cut], y[:cut]),
        loss=loss,
        family="gaussian",
        factor=factor,
        validation=validation,
        epochs=epochs,
        seed=seed,
        progress=False,
    )
    return [100 * (1 - posterior.evaluate(data)["accuracy"]) for data in (validation, test)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--flipped", type=float, default=0.2)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--orders", type=float, nargs="+", default=[1.5, 2.0])
    options = parser.parse_args()

    x, y = MNIST["read_mnist"](options.data, "train")
    test = MNIST["read_mnist"](options.data, "t10k")
    labels = {seed: flip(y, options.flipped, seed) for seed in options.seeds}
    losses: dict[str, Loss] = {"log loss": Categorical()}
    for order in options.orders:
        losses[f"beta {order:g}"] = BetaRobust(Categorical(), beta=order)
        losses[f"gamma {order:g}"] = GammaRobust(Categorical(), gamma=order)

    print("| Loss | Validation error, % | Test error by seed, % | Mean | Cut |")
    print("|---|---|---|---|---|")
    on_validation, on_test = {}, {}
    for name, loss in losses.items():
        runs = [errors(loss, seed, x, labels[seed], test, options.epochs) for seed in labels]
        on_validation[name], on_test[name] = map(mean, zip(*runs, strict=True))
        each = ", ".join(f"{error:.2f}" for _, error in runs)
        cut = 1 - on_test[name] / on_test["log loss"]
        print(
            f"| {name} | {on_validation[name]:.2f} | {each} | {on_test[name]:.2f} | {cut:.0%} |",
            flush=True,
        )
    print(f"\nBest robust loss on validation: {min(list(losses)[1:], key=on_validation.get)}")


if __name__ == "__main__":
    main()
