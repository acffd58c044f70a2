"""The image sets and the networks of Wolinski et al., for the experiments to share.

MNIST is LeCun, Cortes and Burges's, and Fashion-MNIST is Xiao, Rasul and Vollgraf's. Each is a
folder with the four official files, gzipped or not. CIFAR-10 is Krizhevsky, Nair and Hinton's:
the folder of its binary version, or an .npz file with x_train, y_train, x_test and y_test.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from mnist import network as mlp
from mnist import read_mnist

__all__ = ["cifar", "lenet", "mlp", "mnist", "standardised", "vgg13"]
Rows = tuple[Tensor, Tensor]


def mnist(folder: Path) -> tuple[Rows, Rows]:
    return read_mnist(folder, "train"), read_mnist(folder, "t10k")


def cifar(path: Path) -> tuple[Rows, Rows]:
    """Training and test rows, with each colour standardised."""
    if path.is_file():
        arrays = np.load(path)
        parts = [
            (arrays[f"x_{p}"].transpose(0, 3, 1, 2), arrays[f"y_{p}"]) for p in ("train", "test")
        ]
    else:
        parts = []
        for pattern in ("data_batch_*.bin", "test_batch.bin"):
            files = [np.fromfile(file, np.uint8) for file in sorted(path.rglob(pattern))]
            if not files:
                raise SystemExit(f"{path} holds no {pattern}. Give CIFAR-10's binary version.")
            records = np.concatenate(files).reshape(-1, 3073)
            parts.append((records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]))
    return standardised(
        *((torch.tensor(x).float(), torch.tensor(y).long().flatten()) for x, y in parts)
    )


def standardised(training: Rows, test: Rows) -> tuple[Rows, Rows]:
    """In place, by the training images' mean and sd, of each colour if they have colours."""
    x = training[0]
    sd, mean = torch.std_mean(x, (0, 2, 3) if x.ndim == 4 else (0, 1), keepdim=True)
    for images, _ in (training, test):
        images.sub_(mean).div_(sd)
    return training, test


def lenet() -> nn.Module:
    """Pooling before the increasing tanh gives the same function, for a quarter of the tanhs."""
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.MaxPool2d(2), nn.Tanh()),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)),
    )


def vgg13() -> nn.Module:
    """VGG13's ten convolutions, without batch norm or dropout, under a 512-512-10 head."""
    layers: list[nn.Module] = []
    inputs = 3
    for width in (64, 128, 256, 512, 512):
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        inputs = width
    head = nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    model = nn.Sequential(*layers, nn.Flatten(), *head)
    for weight in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        nn.init.kaiming_normal_(weight)  # with torch's default, no signal reaches the top
    return model
