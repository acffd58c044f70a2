"""Parts of models that tempt a shortcut to go wrong, and random models composed of them.

Each part maps rows of some width to rows of the same width. All are deterministic.
"""

import collections
import random
import warnings
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune

SLOPE = 0.2
SEEN = []


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Linear(width, width)


class ReadsAGlobal(Layer):
    def forward(self, x):
        return functional.leaky_relu(self.inner(x), SLOPE)


class Residual(Layer):
    def forward(self, x):
        return x + self.inner(x).tanh()


class InPlace(Layer):
    def forward(self, x):
        return self.inner(x.mul_(0.5)).relu_().clone()


class Branches(Layer):
    def forward(self, x):
        return self.inner(x) if self.inner.bias[0] > 0 else -self.inner(x).tanh()


class KeepsActivations(Layer):
    def forward(self, x):
        hidden = self.inner(x)
        self.last, self.notes = (
            hidden,
            {"all": [hidden], "box": SimpleNamespace(mean=hidden.mean())},
        )
        return hidden


class LogsToAGlobal(Layer):
    def forward(self, x):
        SEEN.append(hidden := self.inner(x))
        return hidden


class Counts(Layer):
    """Its output depends on how often it has trained."""

    def __init__(self, width):
        super().__init__(width)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return self.inner(x) * (1 + 1 / (1 + self.steps))


class CachesInADict(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.store = SimpleNamespace(cache=collections.OrderedDict())

    def forward(self, x):
        cache = self.store.cache
        if self.training or "weight" not in cache:
            cache["weight"] = 2 * self.inner.weight
        return functional.linear(x, cache["weight"], self.inner.bias)


class CachesInANewBuffer(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("merged", None, persistent=False)

    def forward(self, x):
        if self.training or self.merged is None:
            self.merged = self.inner.weight.tanh()
        return functional.linear(x, self.merged, self.inner.bias)


class CachesInPlace(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("merged", torch.zeros(width, width))
        self.register_buffer("valid", torch.tensor(False))

    def forward(self, x):
        if self.training:
            self.valid.fill_(False)
            return self.inner(x)
        if not self.valid:
            self.merged.data.copy_(self.inner.weight)
            self.valid.data.fill_(True)
        return functional.linear(x, self.merged, self.inner.bias) + 0 * self.inner(x)


class HooksAnActivation(Layer):
    def forward(self, x):
        hidden = self.inner(x)
        if hidden.requires_grad:
            hidden.register_hook(lambda grad: -0.5 * grad)
        return hidden


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class ReversesGradients(Layer):
    def forward(self, x):
        return Reversed.apply(self.inner(x))


class Encodes(nn.Module):
    """It pools over padded positions too, or adds a bias to the attention's scores."""

    def __init__(self, width, padded):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        self.encoder, self.padded = nn.TransformerEncoder(layer, 1), padded
        self.into, self.out = nn.Linear(width, 12), nn.Linear(4, width)

    def forward(self, x):
        tokens = self.into(x).view(-1, 3, 4)
        if self.padded:
            padding = torch.arange(3) > torch.arange(len(x))[:, None] % 3
            return self.out(self.encoder(tokens, src_key_padding_mask=padding).mean(1))
        distances = (torch.arange(3.0) - torch.arange(3.0)[:, None]).abs()
        return self.out(self.encoder(tokens, mask=-distances).mean(1))


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def closure(width):
    scale = [0.7]

    class Scaled(Layer):
        def forward(self, x):
            return self.inner(x) * scale[0]

    return Scaled(width)


def tied(width):
    first, second = nn.Linear(width, width), nn.Linear(width, width)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def linear_with(change):
    def build(width):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # the older weight_norm is deprecated
            change(layer := nn.Linear(width, width))
        return layer

    return build


def halve_grad(parameter):
    parameter.grad = parameter.grad / 2


def symmetric(layer):
    return parametrize.register_parametrization(layer, "weight", Symmetric())


CHANGES = {
    "frozen": lambda m: m.requires_grad_(False),
    "tensor hook": lambda m: m.weight.register_hook(torch.tril),
    "accumulation hook": lambda m: m.bias.register_post_accumulate_grad_hook(halve_grad),
    "forward hook": lambda m: m.register_forward_hook(lambda _, x, y: y.flip(-1)),
    "logging hook": lambda m: m.register_forward_hook(lambda _, x, y: SEEN.append(y)),
    "forward pre-hook": lambda m: m.register_forward_pre_hook(lambda _, x: x[0].sin()),
    "backward hook": lambda m: m.register_full_backward_hook(
        lambda _, inputs, __: tuple(g if g is None else 3 * g for g in inputs)
    ),
    "backward pre-hook": lambda m: m.register_full_backward_pre_hook(lambda _, g: (-g[0],)),
    "spectral_norm": parametrizations.spectral_norm,
    "older spectral_norm": nn.utils.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "older weight_norm": nn.utils.weight_norm,
    "orthogonal": parametrizations.orthogonal,
    "own parametrization": symmetric,
    "chained": lambda m: parametrizations.spectral_norm(symmetric(m)),
    "pruned": lambda m: prune.l1_unstructured(m, "weight", 0.3),
}
# Alone, these make a multilayer perceptron.
PLAIN = {
    "linear": lambda width: nn.Linear(width, width),
    "tanh": lambda width: nn.Tanh(),
    "gelu": lambda width: nn.GELU(),
    "global": ReadsAGlobal,
}
ODD = {name: linear_with(change) for name, change in CHANGES.items()} | {
    "residual": Residual,
    "layer norm": nn.LayerNorm,
    "batch norm": nn.BatchNorm1d,
    "tied": tied,
    "closure": closure,
    "in place": lambda width: nn.Sequential(nn.Linear(width, width), InPlace(width)),
    "branch": Branches,
    "keeps activations": KeepsActivations,
    "logs to a global": LogsToAGlobal,
    "counter": Counts,
    "cache in a dict": CachesInADict,
    "cache in a new buffer": CachesInANewBuffer,
    "cache in place": CachesInPlace,
    "activation hook": HooksAnActivation,
    "own function": ReversesGradients,
    "padded encoder": lambda width: Encodes(width, padded=True),
    "biased encoder": lambda width: Encodes(width, padded=False),
    "DataParallel": lambda width: nn.DataParallel(nn.Linear(width, width)),
}


class Recipe:
    """A random model that can be built again and again, with inputs and a number of samples.

    The first seeds take each odd part in turn, so that a short run meets them all.
    """

    def __init__(self, seed):
        chooser, self.seed = random.Random(seed), seed
        self.stem = chooser.choices(["narrow", "wide", "images"], [6, 1, 1])[0]
        self.width, self.samples = 96 if self.stem == "wide" else 6, chooser.choice([1, 3, 4])
        odd = list(ODD)[seed : seed + 1] or chooser.sample(list(ODD), chooser.choice([0, 1, 2, 3]))
        self.names = odd + chooser.choices(list(PLAIN), k=chooser.randint(1, 2))
        chooser.shuffle(self.names)
        self.shape = {"narrow": (7, 5), "wide": (96, 5), "images": (8, 1, 10, 10)}[self.stem]

    def __repr__(self):
        return f"seed {self.seed}: {self.stem}, {self.samples} samples, {self.names}"

    def build(self):
        with torch.random.fork_rng([]):
            torch.manual_seed(self.seed)
            stem = [nn.Linear(5, self.width)]
            if self.stem == "images":
                stem = [nn.Conv2d(1, 16, 3), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()]
                stem.append(nn.Linear(256, self.width))
            parts = [(PLAIN | ODD)[name](self.width) for name in self.names]
            return nn.Sequential(*stem, *parts, nn.Linear(self.width, 2))
