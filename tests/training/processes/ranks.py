"""What each rank runs under torchrun. Every scenario also runs in one process, for comparison."""

import os
import sys
from pathlib import Path

import torch
from problems import LinearProblem, blobs, fit, flat, mlp
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import priorwise as pw

RANK = int(os.environ.get("RANK", 0))


def moments(posterior):
    tensors = [flat(posterior.mean), flat(posterior.std), *posterior.learned.values()]
    return {
        "moments": tensors,
        "history": [list(e) for e in posterior.history],
        "elbo": posterior.elbo,
    }


def conjugate(mode, **options):
    return moments(LinearProblem().fit(distributed=mode, **options))


def with_sampler():
    problem = LinearProblem()
    rows = TensorDataset(problem.x, problem.y)
    loader = DataLoader(rows, batch_size=30, sampler=DistributedSampler(rows))
    return moments(problem.fit(loader, epochs=300))


class Awkward(nn.Module):
    """Tied weights, a padding row, a scalar, a frozen layer, and rows that do not divide evenly."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(RANK)  # rank 0's start must win
        self.embedding, self.padded = nn.Embedding(7, 5), nn.Embedding(7, 5, padding_idx=5)
        self.blocks = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 5)])
        self.head, self.last = nn.Linear(5, 7, bias=False), nn.Linear(7, 1)
        self.head.weight, self.scale = self.embedding.weight, nn.Parameter(torch.tensor(0.5))
        nn.init.constant_(self.blocks[0].bias, 0.1).requires_grad_(False)

    def forward(self, tokens):
        hidden = (self.embedding(tokens) + self.padded(tokens)).mean(1)
        for block in self.blocks:
            hidden = block(hidden).tanh()
        return self.scale * self.last(self.head(hidden))


def points(mode, **options):
    """With no noise, the steps themselves can be compared."""
    model = Awkward().double()
    tokens = torch.randint(7, (41, 3), generator=torch.Generator().manual_seed(0))
    data = tokens, (tokens.double().mean(1) - 3) / 2
    loader = DataLoader(TensorDataset(*data), batch_size=20)  # the last batch has one row
    options = {"family": "dirac", "epochs": 5, "validation": (data[0][:40], data[1][:40])} | options
    return moments(fit(model, loader, distributed=mode, **options))


def noisy(mode, **options):
    model = nn.Sequential(*mlp(4, 9), nn.BatchNorm1d(9), nn.Dropout(0.2), nn.Linear(9, 3))
    options = {"epochs": 10, "batch_size": 32, "validation": blobs(seed=1), "seed": None} | options
    posterior = fit(model, blobs(), distributed=mode, **options)
    return moments(posterior) | {"accuracy": posterior.evaluate(blobs(seed=2))["accuracy"]}


def resumed(mode, folder):
    def crash(state):
        if state.epoch == 4:
            raise KeyError

    options = {"seed": 3, "epochs": 6} | ({"members": 2} if mode == "members" else {})
    saving = {"checkpoint": folder / mode, "checkpoint_every": 5, "resume": True}
    try:
        noisy(mode, callbacks=crash, **options, **saving)
    except KeyError:
        return [noisy(mode, **options, **saving), noisy(mode, **options)]
    return None


def automatic(mode):
    x, y = blobs(150)
    data = x, y[torch.randperm(150, generator=torch.Generator().manual_seed(0))]
    posterior = fit(mlp(4, 32, 3), data, epochs=200, distributed=mode)
    return posterior.factor


def repelled():
    x, y = blobs()
    options = {"penalty": pw.MMD(Normal(0.0, 1.0)), "family": pw.Particles(4), "epochs": 20}
    model, data = mlp(4, 5, 1).double(), (x, y.double())
    return moments(fit(model, data, factor=50, validation=data, distributed="members", **options))


def langevin():
    return conjugate("members", family=pw.Particles(400), epochs=600)


def swept():
    options = {"validation": blobs(seed=1), "family": "dirac", "epochs": 10, "progress": False}
    found = pw.sweep(mlp(4, 5, 3).double(), blobs(), [0.01, 1, 100], seed=0, **options)
    return [moments(posterior) for posterior in found.posteriors]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])

    def forward(self, x):
        return self.experts[RANK if self.training else 0](x)


class Split(IterableDataset):
    def __iter__(self):
        return ((torch.full((4,), float(RANK)), 0) for _ in range(8))


def survives():
    """In-place layers after views, mixed dtypes, and batch norm on a last batch of two rows."""
    x, y = blobs(42)
    layers = nn.Linear(2, 4), nn.ReLU(inplace=True), nn.Flatten()
    block = nn.Sequential(nn.Linear(8, 8).bfloat16(), nn.BatchNorm1d(8))
    model, loader = (
        nn.Sequential(*layers, block, nn.Linear(8, 3)),
        DataLoader(TensorDataset(x.view(-1, 2, 2), y), 20),
    )
    return [
        fit(model, loader, epochs=2, distributed=mode).history[-1].loss for mode in ("ddp", "fsdp")
    ]


def refusal(**job):
    try:
        fit(**{"model": mlp(4, 3), "data": blobs(), "epochs": 1} | job)
    except pw.errors.PriorwiseError as error:
        return str(error)
    return None


def everything(folder):
    x, y = blobs()
    return {
        "ddp": conjugate("ddp", batch_size=40, epochs=200),
        "fsdp": conjugate("fsdp", epochs=400, draws=2),
        "sampler": with_sampler(),
        "langevin": langevin(),
        "repelled": repelled(),
        "automatic": automatic("ddp"),
        "survives": survives(),
        "swept": swept(),
        **{f"points {mode}": points(mode) for mode in ("ddp", "fsdp")},
        **{f"noisy {mode}": noisy(mode) for mode in ("ddp", "fsdp")},
        **{f"resumed {mode}": resumed(mode, folder) for mode in ("ddp", "fsdp", "members")},
        "refusals": [
            refusal(data=(x, y.roll(RANK))),
            refusal(factor=1 + RANK),
            refusal(model=mlp(4, 3 + RANK)),
            refusal(family="full", distributed="fsdp"),
            refusal(family=pw.Particles(3), distributed="members"),
            refusal(checkpoint=folder / "absent" / "run"),
            refusal(data=Split()),
            refusal(model=Experts(), distributed="fsdp"),
        ],
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.save(everything(folder), folder / f"{RANK}.pt")
    # Last, rank 1 dies in mid-fit.
    noisy("ddp", callbacks=lambda state: RANK and state.epoch == 2 and os._exit(3))
    (folder / "survived").touch()
