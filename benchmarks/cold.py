"""Seconds from a cold process to a test NLL of 0.055 on MNIST, beside tuned IVON.

    python benchmarks/cold.py --data DIR

Each run is a new process that imports, reads the files, trains 784-200-100-10 on 54,000 rows and
predicts the test rows from 16 draws. The epochs grow until the mean NLL over the seeds reaches the
target. priorwise has family="gaussian" and otherwise its defaults. IVON has the best of ten
settings: lr 0.2 on a cosine schedule, hess_init 0.1, ess n and weight decay 1e-4. examples/mnist.py
says what DIR holds.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

TARGET, ROWS, DRAWS = 0.055, 54_000, 16
EPOCHS = {"priorwise": (3, 4, 5, 6, 8, 10, 14, 20), "IVON": (10, 14, 20, 30)}


def train(trainer: str, folder: Path, epochs: int, seed: int, device: str) -> float:
    import torch

    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from mnist import network, read_mnist  # its `import priorwise` loads nothing yet

    x, y = (tensor[:ROWS].to(device) for tensor in read_mnist(folder, "train"))
    x_test, y_test = (tensor.to(device) for tensor in read_mnist(folder, "t10k"))
    for pixels in (x, x_test):
        pixels.sub_(0.1307).div_(0.3081)  # IVON's settings are for standardised pixels
    torch.manual_seed(seed)
    model = network().to(device)
    if trainer == "priorwise":
        import priorwise as pw

        posterior = pw.fit(model, (x, y), family="gaussian", epochs=epochs, progress=False)
        return -posterior.predict(x_test, DRAWS).log_prob(y_test).mean().item()

    from ivon import IVON

    optimiser = IVON(model.parameters(), lr=0.2, ess=ROWS, hess_init=0.1, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * -(-ROWS // 128))
    for _ in range(epochs):
        for rows in torch.randperm(ROWS, device=device).split(128):
            with optimiser.sampled_params(train=True):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
            schedule.step()
    probs = 0
    for _ in range(DRAWS):
        with optimiser.sampled_params(), torch.no_grad():
            probs += model(x_test).softmax(1) / DRAWS
    return torch.nn.functional.nll_loss(probs.log(), y_test).item()


def timed(*arguments: object) -> tuple[float, str]:
    """A new Python process's seconds and output."""
    start = time.perf_counter()
    ended = subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start, ended.stdout.decode()


def to_target(trainer: str, folder: Path, seeds: int, device: str) -> tuple[str, float]:
    """A name and seconds. If it never gets there, those of its best run, and the name says so."""
    tried = []
    for epochs in EPOCHS[trainer]:
        common = __file__, "--data", folder, "--device", device, "--run", trainer, epochs
        runs = [timed(*common, seed) for seed in range(seeds)]
        seconds, nll = (statistics.mean(map(float, column)) for column in zip(*runs, strict=True))
        print(f"  {trainer}, {epochs} epochs: {nll:.4f} in {seconds:.1f} s", file=sys.stderr)
        if nll <= TARGET:
            return trainer, seconds
        tried.append((nll, seconds))
    if trainer == "priorwise":
        return trainer, float("inf")
    return f"{trainer}, which only reaches {min(tried)[0]:.4f}", min(tried)[1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        trainer, epochs, seed = options.run
        print(train(trainer, options.data, int(epochs), int(seed), options.device))
        return
    (_, own), (name, peer) = (
        to_target(name, options.data, options.seeds, options.device) for name in EPOCHS
    )
    print(f"priorwise {own:.1f} s, {name} {peer:.1f} s: {peer / own:.2f}x")


if __name__ == "__main__":
    main()
