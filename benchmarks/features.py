"""What each feature costs at a usual size and at ten times that, to show what grows too fast.

    python benchmarks/features.py [--only laplace certify] [--scales 1 10]

Each cell is from a new process, on one thread: the CPU seconds of a first call and of a second,
and how many MB the process grew at its peak. A second call is left out if the first was slow.
"""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import torch
from networks import dense
from predict import peak_memory
from torch import Tensor, nn
from torch.distributions import HalfCauchy, HalfNormal, Normal
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise.tabular import Classifier, Regressor

Call = Callable[[], object]
Rows = tuple[Tensor, Tensor]
SLOW_SECONDS = 3.0
FEATURES: dict[str, tuple[Callable[[int], Call], int, str]] = {}


def feature(size: int, unit: str = "rows") -> Callable:
    """Lists a function that takes a size, does the set-up, and returns the call to time."""

    def listed(prepare: Callable[[int], Call]) -> None:
        FEATURES[prepare.__name__] = prepare, size, unit

    return listed


def numbers(rows: int, columns: int = 8) -> Rows:
    x = torch.randn(rows, columns)
    return x, x[:, 0].sin() + x[:, 1] * x[:, -1] + 0.2 * torch.randn(rows)


def labels(rows: int, classes: int = 5) -> Rows:
    x = torch.randn(rows, 8)
    weights = torch.randn(8, classes, generator=torch.Generator().manual_seed(0))
    return x, (x @ weights + torch.randn(rows, classes)).argmax(1)


def fitted(data: Rows, outputs: int = 1, width: int = 50) -> pw.Posterior:
    return pw.fit(dense(8, width, width, outputs), data, epochs=20, progress=False)


def table(rows: int) -> tuple[pd.DataFrame, pd.Series]:
    """Numbers, a category, free text, a repeated id and a date."""
    x, y = numbers(rows, 4)
    frame, patient = pd.DataFrame(x.numpy()).add_prefix("x"), torch.randint(rows // 5, (rows,))
    frame["kind"] = [f"kind {n}" for n in torch.randint(12, (rows,)).tolist()]
    frame["note"] = [
        " ".join(f"w{n}x" for n in row) for row in torch.randint(99, (rows, 6)).tolist()
    ]
    frame["patient_id"] = [f"P{n}" for n in patient.tolist()]
    frame["day"] = pd.Timestamp("2020") + pd.to_timedelta(torch.randint(900, (rows,)).numpy(), "D")
    return frame, pd.Series((y + torch.randn(rows)[patient]).numpy())


@feature(30)
def refit(rows: int) -> Call:
    x, y = numbers(rows)
    posterior = pw.fit(dense(8, 50, 1), (x[1:], y[1:]), progress=False)
    return lambda: pw.fit(posterior, (x, y), progress=False)


@feature(1_000)
def fit_numbers(rows: int) -> Call:
    return lambda: pw.fit(dense(8, 50, 1), numbers(rows), progress=False)


@feature(1_000)
def fit_labels(rows: int) -> Call:
    return lambda: pw.fit(dense(8, 64, 64, 5), labels(rows), progress=False)


@feature(10, "classes")
def fit_classes(classes: int) -> Call:
    return lambda: pw.fit(dense(8, 64, classes), labels(2_000, classes), progress=False)


@feature(50, "units in each of two layers")
def fit_width(width: int) -> Call:
    return lambda: pw.fit(dense(8, width, width, 1), numbers(500), progress=False)


@feature(300)
def fit_loader(rows: int) -> Call:
    loader = DataLoader(TensorDataset(*numbers(rows)), 32, shuffle=True)
    return lambda: pw.fit(dense(8, 50, 1), loader, progress=False)


@feature(10_000)
def predict_intervals(rows: int) -> Call:
    posterior, x = fitted(numbers(500)), numbers(rows)[0]
    return lambda: posterior.predict(x).interval(0.9)


@feature(10_000)
def predict_labels(rows: int) -> Call:
    posterior, x = fitted(labels(500), 5), labels(rows)[0]
    return lambda: posterior.predict(x).model_entropy


@feature(100)
def input_gradients(rows: int) -> Call:
    posterior, x = fitted(numbers(500)), numbers(rows)[0].requires_grad_()
    return lambda: posterior.predict(x).model_std.sum().backward()


@feature(10, "models")
def sample_models(count: int) -> Call:
    posterior, x = fitted(numbers(500)), numbers(100)[0]
    return lambda: [model(x) for model in posterior.sample_models(count)]


@feature(50, "units in each of two layers")
def save_and_load(width: int) -> Call:
    posterior = fitted(numbers(500), width=width)

    def call() -> None:
        with tempfile.TemporaryDirectory() as folder:
            posterior.save(Path(folder, "posterior"))
            pw.load(Path(folder, "posterior"), dense(8, width, width, 1))

    return call


@feature(5_000)
def laplace(rows: int) -> Call:
    trained, data = fitted(labels(500), 5, width=200).mean_model(), labels(rows)
    return lambda: pw.laplace(trained, data)


@feature(100)
def function_kl(rows: int) -> Call:
    model = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 1))
    penalty = pw.FunctionKL(pw.priors.GaussianProcess())
    return lambda: pw.fit(model, numbers(rows, 2), penalty=penalty, progress=False)


@feature(2_000)
def conformal(rows: int) -> Call:
    posterior, data = fitted(numbers(500)), numbers(rows)
    return lambda: posterior.calibrate(data).predict(data[0]).interval(0.9)


@feature(2_000)
def full_metrics(rows: int) -> Call:
    posterior, (x, y) = fitted(numbers(500)), numbers(rows)
    return lambda: posterior.predict(x).metrics(y, full=True)


@feature(2_000)
def certify(rows: int) -> Call:
    return lambda: pw.certify(dense(8, 50, 5), labels(rows), progress=False)


@feature(5_000)
def regression(rows: int) -> Call:
    return lambda: pw.fit(nn.Linear(20, 1), numbers(rows, 20), progress=False).summary()


@feature(20, "inputs")
def logistic_regression(columns: int) -> Call:
    x, y = numbers(2_000, columns)
    data, loss = (x, (y > 0).float()), pw.losses.Bernoulli()
    return lambda: pw.fit(nn.Linear(columns, 1), data, loss=loss, progress=False).summary()


@feature(10, "groups of 10 rows")
def hierarchy(groups: int) -> Call:
    model = pw.Model(
        lambda group, effect, noise: Normal(effect[group], noise),
        mu=Normal(0, 5),
        tau=HalfCauchy(2),
        noise=HalfNormal(2),
        effect=lambda mu, tau: Normal(mu, tau).expand([groups]),
    )
    group = torch.arange(groups).repeat(10)
    y = torch.randn(groups)[group] + torch.randn(len(group))
    return lambda: pw.fit(model, (group, y), progress=False).summary()


@feature(1_000)
def negative_binomial(rows: int) -> Call:
    x, y = numbers(rows)
    data, loss = (x, torch.poisson(y.clamp(max=4).exp())), pw.losses.NegativeBinomial()
    return lambda: pw.fit(dense(8, 50, 1), data, loss=loss, progress=False).predict(x).interval(0.9)


@feature(8, "new tokens, for 8 prompts")
def generate(tokens: int) -> Call:
    import transformers

    sizes = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, vocab_size=5_000)
    text = torch.randint(5_000, (16, 8))
    rows = {"input_ids": text, "labels": text}
    posterior = pw.fit(transformers.GPT2LMHeadModel(sizes), rows, epochs=1, progress=False)
    return lambda: posterior.generate(text[:8], samples=4, max_new_tokens=tokens, pad_token_id=0)


@feature(1_000)
def table_with_groups_and_dates(rows: int) -> Call:
    x, y = table(rows)
    return lambda: Regressor(random_state=0).fit(x, y)


@feature(10_000)
def table_intervals(rows: int) -> Call:
    model, x = Regressor(random_state=0, epochs=20).fit(*table(500)), table(rows)[0]
    return lambda: model.predict_interval(x)


@feature(20, "columns")
def table_columns(columns: int) -> Call:
    x, y = numbers(1_000, columns)
    return lambda: Classifier(random_state=0).fit(x.numpy(), (y > 0).numpy())


def measured(name: str, scale: int) -> str:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    prepare, size, _ = FEATURES[name]
    call, times = prepare(size * scale), list[float]()
    with peak_memory() as peak:
        while len(times) < 2 and sum(times) < SLOW_SECONDS:
            start = time.thread_time()
            call()
            times.append(time.thread_time() - start)
    return f"{', '.join(f'{seconds:.2g}' for seconds in times)} s, {peak[0]:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    options = parser.parse_args()
    print(f"| Feature | Size | {' | '.join(f'{scale}x' for scale in options.scales)} |")
    print("|---" * (2 + len(options.scales)) + "|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in options.only:
            cells = [pool.submit(measured, name, scale).result() for scale in options.scales]
            _, size, unit = FEATURES[name]
            print(f"| {name} | {size:,} {unit} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
