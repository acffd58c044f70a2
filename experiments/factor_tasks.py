"""The tasks on which the automatic factor is judged. The last three had no part in its design."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import images
import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from torch import Tensor, nn

Rows = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Folders:
    data: Path  # with MNIST/, uci/ and tables/
    fashion: Path
    cifar: Path


@dataclass(frozen=True)
class Task:
    """`split` gives the training, validation and test rows for a seed."""

    split: Callable[[Folders, int], tuple[Rows, Rows, Rows]]
    network: Callable[[], nn.Module]
    seeds: int
    epochs: int | None = None
    set_aside: bool = False


def dense(*widths: int, activation: type[nn.Module] = nn.ReLU) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        pairs = itertools.pairwise(widths)
        return nn.Sequential(*[m for pair in pairs for m in (nn.Linear(*pair), activation())][:-1])

    return build


def small_convolutions() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(400, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def table(read: Callable[[Folders], tuple[np.ndarray, np.ndarray]], labels: bool) -> Callable:
    """70% to train on, 10% for validation and 20% to test on, standardised by the first."""

    def split(folders: Folders, seed: int) -> tuple[Rows, ...]:
        x, y = (torch.tensor(np.asarray(values, dtype=np.float32)) for values in read(folders))
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
        rows = order.tensor_split([round(0.7 * len(y)), round(0.8 * len(y))])
        sd, mean = torch.std_mean(x[rows[0]], 0)
        x = (x - mean) / sd.clamp(min=0.05 * float(sd.median()))
        y = y.long() if labels else (y - y[rows[0]].mean()) / y[rows[0]].std()
        return tuple((x[own], y[own]) for own in rows)

    return split


def pictures(read: Callable[[Folders], tuple[Rows, Rows]], rows: int) -> Callable:
    def split(folders: Folders, seed: int) -> tuple[Rows, ...]:
        (x, y), test = read(folders)
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
        training, validation = order[:rows], order[-rows // 9 :]
        return (x[training], y[training]), (x[validation], y[validation]), test

    return split


def uci(name: str) -> Callable:
    def read(folders: Folders) -> tuple[np.ndarray, np.ndarray]:
        values = pd.read_csv(folders.data / "uci" / f"{name}.csv").to_numpy()
        return values[:, :-1], values[:, -1]

    return table(read, labels=False)


def wine(folders: Folders) -> tuple[np.ndarray, np.ndarray]:
    frame = pd.read_csv(folders.data / "tables" / "winequality-red.csv", sep=";")
    return frame.iloc[:, :-1], frame.iloc[:, -1].clip(5, 7) - 5


def titanic(folders: Folders) -> tuple[np.ndarray, np.ndarray]:
    frame = pd.read_csv(folders.data / "tables" / "titanic.csv").rename(columns=str.lower)
    x = pd.get_dummies(frame[["pclass", "sex", "age", "sibsp", "parch", "fare"]], drop_first=True)
    return x.fillna(x.median()), frame["survived"]


def bundled(load: Callable, labels: bool) -> Callable:
    return table(lambda folders: load(return_X_y=True), labels)


def mnist(folders: Folders) -> tuple[Rows, Rows]:
    return images.mnist(folders.data / "MNIST")


def fashion(folders: Folders) -> tuple[Rows, Rows]:
    return images.mnist(folders.fashion)


def cifar(folders: Folders) -> tuple[Rows, Rows]:
    return images.cifar(folders.cifar)


TASKS = {
    "yacht": Task(uci("yacht"), dense(6, 50, 1), 5),
    "diabetes": Task(bundled(datasets.load_diabetes, False), dense(10, 50, 50, 1), 5),
    "concrete": Task(uci("concrete"), dense(8, 50, 1), 5),
    "energy": Task(uci("energy"), dense(8, 100, 1, activation=nn.Tanh), 5),
    "kin8nm": Task(uci("kin8nm"), dense(8, 64, 64, 1), 2),
    "cancer": Task(bundled(datasets.load_breast_cancer, True), dense(30, 50, 2), 5),
    "wine": Task(table(wine, True), dense(11, 64, 64, 3), 5),
    "digits": Task(bundled(datasets.load_digits, True), dense(64, 100, 10), 5),
    "MNIST, convolutional": Task(pictures(mnist, 3_000), small_convolutions, 1, 60),
    "Fashion-MNIST, 5,000": Task(pictures(fashion, 5_000), dense(784, 100, 10), 1, 50),
    "MNIST": Task(pictures(mnist, 54_000), images.mlp, 1),
    "CIFAR-10, LeNet": Task(pictures(cifar, 5_000), images.lenet, 1, 30),
    "power-plant": Task(uci("power-plant"), dense(4, 100, 100, 1), 2, set_aside=True),
    "titanic": Task(table(titanic, True), dense(6, 100, 2), 5, set_aside=True),
    "Fashion-MNIST": Task(pictures(fashion, 54_000), images.mlp, 1, set_aside=True),
}
