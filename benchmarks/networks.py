"""The networks that the benchmarks train, with random data of the right shape."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


def dense(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def lenet() -> nn.Sequential:
    features = [nn.Conv2d(3, 6, 5), nn.Tanh(), nn.MaxPool2d(2)]
    features += [nn.Conv2d(6, 16, 5), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, *dense(400, 120, 84, 10))


def vgg13() -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([3, 64, 128, 256, 512, 512]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


class Written(nn.Module):
    """A dense network as a class of one's own."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths[:-1]))
        self.last = nn.Linear(*widths[-2:])

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = torch.relu(layer(x))
        return self.last(x)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return (x + super().forward(x)).relu()


def resnet() -> nn.Sequential:
    def normalised(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]

    layers: list[nn.Module] = []
    for inputs, width in itertools.pairwise([3, 16, 32, 64]):
        layers += [*normalised(inputs, width, 1 + (inputs > 3)), nn.ReLU()]
        layers.append(Residual(*normalised(width, width), nn.ReLU(), *normalised(width, width)))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def encoder() -> nn.Sequential:
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Linear(16, 128), *blocks, nn.Flatten(), nn.Linear(24 * 128, 10))


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    batch: int
    batches: int  # in an epoch
    epochs: int  # in a timed round

    @property
    def rows(self) -> int:
        return self.batch * self.batches

    @property
    def steps(self) -> int:
        return self.batches * self.epochs

    def data(self, device: str) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(self.rows, *self.shape, generator=generator)
        return x.to(device), torch.randint(10, (self.rows,), generator=generator).to(device)


WORKLOADS = {
    "tiny": Workload(lambda: dense(8, 50, 10), (8,), 32, 300, 10),
    "mlp": Workload(lambda: dense(784, 200, 100, 10), (784,), 128, 420, 2),
    "wide": Workload(lambda: dense(784, 1024, 1024, 10), (784,), 128, 150, 1),
    "deep": Workload(lambda: dense(100, *[256] * 6, 10), (100,), 256, 100, 1),
    "narrow": Workload(lambda: dense(30, 96, 64, 32, 10), (30,), 64, 200, 6),
    "resnet": Workload(resnet, (3, 32, 32), 64, 40, 1),
    "encoder": Workload(encoder, (24, 16), 32, 150, 1),
    "lenet": Workload(lenet, (3, 32, 32), 128, 150, 1),
    "vgg13": Workload(vgg13, (3, 32, 32), 128, 8, 1),
}
