"""A battery of architectures, depths, units and forms of data, all under `fit`'s defaults.

    python experiments/units.py [--seed 0] [--family gaussian] [--only NAME ...]

Each case draws its own units for every column, over twelve orders of magnitude. It passes if the
test error is under half of a constant's, and the exported mean model agrees with `predict`.
"""

import argparse
import itertools
import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader

import priorwise as pw

ROWS, COLUMNS, WIDTH = 400, 5, 24


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(self.layers, x)


def chain(depth, activation=nn.ReLU, norm=nn.Identity, inputs=COLUMNS, outputs=2):
    pairs = itertools.pairwise([inputs, *[WIDTH] * depth])
    hidden = [m for a, b in pairs for m in (nn.Linear(a, b), norm(b), activation())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def residual(blocks):
    def block():
        return Net(lambda m, h: h + m.inner(h), inner=chain(1, inputs=WIDTH, outputs=WIDTH))

    middle = [block() for _ in range(blocks)]
    return nn.Sequential(nn.Linear(COLUMNS, WIDTH), *middle, nn.Linear(WIDTH, 2))


def attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    layers = {"head": nn.Linear(8, 2), "layer": layer, "into": nn.Linear(COLUMNS, 8)}
    return Net(lambda m, x: m.head(m.layer(m.into(x)).mean(1)), **layers)


def convolution():
    layers = {"head": nn.Linear(WIDTH, 2), "conv": nn.Conv1d(COLUMNS, WIDTH, 3, padding=1)}
    return Net(lambda m, x: m.head(m.conv(x.mT).relu().mean(2)), **layers)


def recurrent():
    layers = {"head": nn.Linear(12, 2), "lstm": nn.LSTM(COLUMNS, 12, batch_first=True)}
    return Net(lambda m, x: m.head(m.lstm(x)[0][:, -1]), **layers)


def wide_and_deep():
    return Net(lambda m, x: m.deep(x) + m.wide(x), deep=chain(2), wide=nn.Linear(COLUMNS, 2))


def skip_from_input():
    layers = {"head": nn.Linear(COLUMNS + WIDTH, 2), "body": chain(1, outputs=WIDTH)}
    return Net(lambda m, x: m.head(torch.cat([x, m.body(x)], 1)), **layers)


def weight_norm():
    model = chain(2)
    for layer in (model[0], model[-1]):
        nn.utils.parametrizations.weight_norm(layer)
    return model


def no_biases():
    layers = nn.Linear(COLUMNS, WIDTH, bias=False), nn.SiLU(), nn.Linear(WIDTH, 2, bias=False)
    return nn.Sequential(*layers)


MODELS = {
    "gelu-2": lambda: chain(2, nn.GELU),
    "relu-10": lambda: chain(10),
    "elu-14": lambda: chain(14, nn.ELU),
    "leaky-20": lambda: chain(20, nn.LeakyReLU),
    "tanh-12": lambda: chain(12, nn.Tanh),
    "sigmoid-9": lambda: chain(9, nn.Sigmoid),
    "layer-norm-8": lambda: chain(8, norm=nn.LayerNorm),
    "batch-norm-8": lambda: chain(8, norm=nn.BatchNorm1d),
    "residual-12": lambda: residual(5),
    "wide-and-deep": wide_and_deep,
    "skip-from-input": skip_from_input,
    "weight-norm": weight_norm,
    "no-biases": no_biases,
    "attention": attention,
    "convolution": convolution,
    "recurrent": recurrent,
}
SEQUENCES = ("attention", "convolution", "recurrent")
FORMS = {
    "tensors": lambda x, y: (x.float(), y.float()),
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "loader": lambda x, y: DataLoader([*zip(x, y, strict=True)], 100, shuffle=True),
}


def in_any_units(values):
    columns = values.shape[-1]
    scale = 10 ** (12 * torch.rand(columns, dtype=torch.float64) - 6)
    return scale * (values + 30 * torch.randn(columns))


def problem(is_sequence):
    x = torch.randn(3 * ROWS, COLUMNS, dtype=torch.float64)
    x[:, 3], x[:, 4] = x[:, 3].exp(), (x[:, 4] > 1).double()
    y = torch.stack([x[:, 0] * x[:, 1].tanh() + x[:, 4], x[:, 2].abs() + x[:, 3].sqrt()], 1)
    y += 0.15 * torch.randn_like(y)
    if is_sequence:
        x = x[:, None] + 0.05 * torch.randn(len(x), 3, COLUMNS)
    return in_any_units(x), in_any_units(y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--family")
    parser.add_argument("--only", nargs="+", default=list(MODELS), choices=list(MODELS))
    options, passed = parser.parse_args(), 0
    for name in options.only:
        torch.manual_seed(seed := zlib.crc32(name.encode()) + options.seed)
        (x, y), form = problem(name in SEQUENCES), list(FORMS)[seed % len(FORMS)]
        data = FORMS[form](x[:ROWS], y[:ROWS])
        posterior = pw.fit(MODELS[name](), data, family=options.family, progress=False)
        x, y = x[ROWS:].float(), y[ROWS:]
        error = ((posterior.predict(x).mean - y).square().mean(0).sqrt() / y.std(0)).max()
        with torch.no_grad():
            gaps = posterior.mean_model()(x) - posterior.predict(x, mean_weights=True).mean
        passed += (is_right := bool(error < 0.5 and (gaps.abs() / y.std(0)).max() < 0.01))
        print(f"{'right' if is_right else 'WRONG'}  {name:<16} {form:<8} {error:.2f}", flush=True)
    print(f"{passed} of {len(options.only)} right")


if __name__ == "__main__":
    main()
