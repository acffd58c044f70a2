"""`pw.laplace` beside laplace-torch, on networks that Adam has overfitted to Fashion-MNIST.

    python experiments/trained_networks.py --fashion DIR --mnist DIR [--peer]

Each DIR holds the four official files. The NLL is on 2,000 test images. The AUROC is that of the
entropy, for telling 2,000 of MNIST's from them. Times are CPU seconds, and a prediction's is for
those 4,000 images. `--peer` adds laplace-torch, which must be installed, with its Kronecker
structure and probit predictions. Its posterior over all the weights is so slow that it gets only
`--slow-rows` of each kind, and its time is scaled up. Ours is scored on those rows too.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from images import mnist
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw

TRAINING_ROWS, VALIDATION_ROWS, TEST_ROWS = 10_000, 1_000, 2_000


def dense() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))


def convolutional() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 10)),
    )


NETWORKS = {"dense": (dense, 50), "convolutional": (convolutional, 40)}  # with their epochs


def trained(name: str, x: Tensor, y: Tensor, cache: Path | None) -> nn.Module:
    torch.manual_seed(0)
    make, epochs = NETWORKS[name]
    model, saved = make(), cache and cache / f"{name}.pt"
    if saved and saved.exists():
        model.load_state_dict(torch.load(saved))
        return model.eval()
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(128):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
    if saved:
        torch.save(model.state_dict(), saved)
    return model.eval()


def timed(function: Callable, repeats: int = 1) -> tuple:
    """The result, and the least CPU time."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return result, min(times)


def scores(probs: Tensor, labels: Tensor) -> tuple[float, float]:
    """The NLL and the AUROC, where the unfamiliar rows are the second half."""
    nll = -probs[: len(labels)].gather(1, labels[:, None]).log().mean()
    unfamiliar = torch.arange(len(probs)) >= len(labels)
    return float(nll), roc_auc_score(unfamiliar, torch.special.entr(probs).sum(1))


class Ours:
    """A posterior as a function from images to probabilities."""

    def __init__(self, model: nn.Module, data: tuple, **options) -> None:
        self.posterior = pw.laplace(model, data, **options)

    def __call__(self, x: Tensor) -> Tensor:
        return self.posterior.predict(x).probs


def peers(model: nn.Module, data: tuple, weights: str, validation: tuple | None) -> Callable:
    from laplace import Laplace

    posterior = Laplace(model, "classification", weights, "kron")
    posterior.fit(DataLoader(TensorDataset(*data), 256))
    if validation is None:
        posterior.optimize_prior_precision(pred_type="glm", method="marglik")
    else:
        loader = DataLoader(TensorDataset(*validation), 256)
        posterior.optimize_prior_precision("glm", "gridsearch", val_loader=loader, grid_size=25)
    return lambda x: torch.cat(
        [posterior(some) for some in x.split(50 if weights == "all" else 500)]
    )


def images(folder: Path) -> list[tuple[Tensor, Tensor]]:
    return [(x.view(-1, 1, 28, 28), y) for x, y in mnist(folder)]


def compare(name: str, options: argparse.Namespace) -> None:
    (x, y), (test, labels) = images(options.fashion)
    other = images(options.mnist)[1][0]
    data = x[:TRAINING_ROWS], y[:TRAINING_ROWS]
    validation = x[-VALIDATION_ROWS:], y[-VALIDATION_ROWS:]
    model = trained(name, *data, options.cache)
    both, few = (TEST_ROWS, options.slow_rows), (options.slow_rows,)
    mine, theirs = (functools.partial(each, model, data) for each in (Ours, peers))
    head = [key for key, layer in model.named_children() if isinstance(layer, nn.Linear)]
    repeats = 9 if name == "dense" else 1
    methods = {
        "softmax": (lambda: torch.no_grad()(lambda x: model(x).softmax(1)), both[:1], 9),
        "pw.laplace": (mine, both, repeats),
        "pw.laplace, validation": (lambda: mine(validation=validation), both[:1], 1),
        "pw.laplace, last layer": (lambda: mine(random="last"), both[:1], 5),
    }
    if name != "dense":
        methods["pw.laplace, dense layers"] = (lambda: mine(random=head), both[:1], 5)
    if options.peer:
        methods |= {
            "laplace-torch, last layer": (lambda: theirs("last_layer", None), both[:1], 1),
            "laplace-torch, last, validation": (
                lambda: theirs("last_layer", validation),
                both[:1],
                1,
            ),
            "laplace-torch, all weights": (lambda: theirs("all", None), few, 1),
        }
    print(f"\n{name:32} {'rows':>5} {'NLL':>6} {'AUROC':>6} {'fit':>6} {'predict':>8}")
    for method, (fit, counts, repeats) in methods.items():
        if options.only and options.only not in method:
            continue
        predict, fitting = timed(fit)
        for rows in counts:
            inputs = torch.cat([test[:rows], other[:rows]])
            probs, seconds = timed(functools.partial(predict, inputs), repeats)
            nll, auroc = scores(probs, labels[:rows])
            seconds *= TEST_ROWS / rows
            line = f"{method:32} {rows:5} {nll:6.3f} {auroc:6.3f} {fitting:6.2f} {seconds:8.4f}"
            if isinstance(predict, Ours):
                doubt = predict.posterior.predict(inputs).model_entropy
                auroc = roc_auc_score(torch.arange(2 * rows) >= rows, doubt)
                line += f"   AUROC of model_entropy {auroc:.3f}"
            print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--fashion", type=Path, required=True)
    parser.add_argument("--mnist", type=Path, required=True)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--only", help="runs the methods whose names contain this")
    parser.add_argument("--slow-rows", type=int, default=300)
    parser.add_argument("--cache", type=Path, help="a folder to keep the trained weights in")
    arguments = parser.parse_args()
    for each in arguments.networks:
        compare(each, arguments)
