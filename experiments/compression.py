"""The 784-200-100-10 MNIST network at 5% of its weights and at 3 bits, beside the usual methods.

    python experiments/compression.py --data DIR [--epochs 20] [--seeds 0 1 2] [--split test]

DIR holds the four files of LeCun, Cortes and Burges's MNIST, gzipped or not, at any depth.
`torchvision.datasets.MNIST(DIR, download=True)` fetches them. The dense fit has factor 0.03. Every
method runs at its defaults, which were chosen with `--split validation`.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

import priorwise as pw
from priorwise.compression import Report

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from mnist import TRAINING_ROWS, network, read_mnist

KEEP, BITS, NEURONS = 0.05, 3, 0.25


def reports(
    posterior: pw.Posterior, training: tuple, scored: tuple
) -> Iterator[tuple[str, Report]]:
    common = {"validation": scored, "progress": False}
    yield "Dense mean network", posterior.prune(1, **common).report
    yield "Dense, retrained as long", posterior.prune(1, training, **common).report
    for unit, keep in (("weights", KEEP), ("neurons", NEURONS)):
        for manner, data in (("retrained", training), ("at once", None)):
            for by in ("snr", "magnitude"):
                pruned = posterior.prune(keep, data, unit=unit, by=by, **common)
                yield f"{keep:.0%} of {unit} by {by}, {manner}", pruned.report
    yield f"{BITS} bits, retrained", posterior.quantize(BITS, training, **common).report
    yield f"{BITS} bits, rounded on the posterior's grid", posterior.quantize(BITS, **common).report
    largest = {name: w.abs().max().item() for name, w in posterior.mean.items() if w.ndim > 1}
    steps = {name: size / (2 ** (BITS - 1) - 1) for name, size in largest.items()}
    plain = posterior.quantize(BITS, step=steps, **common)
    yield f"{BITS} bits, rounded on a grid that spans the weights", plain.report
    both = posterior.quantize(BITS, training, keep=KEEP, **common)
    yield f"{KEEP:.0%} of weights and {BITS} bits, retrained", both.report


def row(label: str, runs: list[Report]) -> str:
    lost = [100 * (run.before["accuracy"] - run.after["accuracy"]) for run in runs]
    cells = [
        f"{statistics.mean(run.after['accuracy'] for run in runs):.2%}",
        f"{statistics.mean(lost):.2f} ({', '.join(f'{each:.2f}' for each in lost)})",
        f"{statistics.mean(run.after['nll'] for run in runs):.3f}",
        f"{statistics.mean(run.bytes_after for run in runs) / 1000:.0f}",
    ]
    return f"| {label} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    x, y = read_mnist(options.data, "train")
    training = x[:TRAINING_ROWS], y[:TRAINING_ROWS]
    validation = x[TRAINING_ROWS:], y[TRAINING_ROWS:]
    scored = read_mnist(options.data, "t10k") if options.split == "test" else validation
    results = defaultdict(list)
    for seed in options.seeds:
        torch.manual_seed(seed)
        model = network().to(options.device)
        posterior = pw.fit(
            model,
            training,
            family="gaussian",
            factor=0.03,
            validation=validation,
            epochs=options.epochs,
            seed=seed,
            progress=False,
        )
        for label, report in reports(posterior, training, scored):
            results[label].append(report)
            print(row(label, [report]), file=sys.stderr, flush=True)
    print(
        "| Method | Accuracy | Points lost (each seed) | NLL | kB, packed |\n|---|---|---|---|---|"
    )
    print("\n".join(row(label, runs) for label, runs in results.items()))


if __name__ == "__main__":
    main()
