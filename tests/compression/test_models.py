"""Any model that `fit` takes can be compressed, and is left as it was."""

import copy
import io

import pytest
import torch
from problems import fit, flat
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(3, 4, padding_idx=0), nn.Linear(48, 2)

    def forward(self, x):
        return self.head(self.table((x > -0.5).long() + (x > 0.5)).flatten(1))


def head(*layers, width=12):
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 2))


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return head(first, nn.Tanh(), second)


def frozen():
    return head(nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)).requires_grad_(False))


MODELS = {
    "batch norm": lambda: head(nn.Conv1d(3, 5, 1), nn.BatchNorm1d(5), nn.ReLU(), width=20),
    "lstm": Recurrent,
    "attention": lambda: head(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    "padded embedding": Words,
    "tied": tied,
    "frozen": frozen,
    "weight norm": lambda: head(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))),
    "float64": lambda: head(nn.Linear(4, 4)).double(),
    "bfloat16": lambda: head(nn.Linear(4, 4)).bfloat16(),
}


def sequences():
    x = torch.randn(96, 3, 4, generator=torch.Generator().manual_seed(0))
    return x, (x[:, -1, 0] > 0).long()


def fitted(name, **options):
    torch.manual_seed(0)
    model = MODELS[name]()
    return model, fit(
        model, sequences(), **{"epochs": 30, "batch_size": 32, "factor": 0.05} | options
    )


@pytest.mark.parametrize("name", MODELS)
def test_it_is_pruned_and_quantised_and_nothing_else_changes(name):
    model, posterior = fitted(name)
    originals = model, posterior.contents.model
    before = copy.deepcopy([each.state_dict() for each in originals])
    options = {"epochs": 30, "batch_size": 32, "progress": False}
    small, report = posterior.quantize(3, sequences(), keep=0.4, **options)
    assert report.after["accuracy"] > 0.8 and report.kept < 0.41
    assert all(len(small.get_parameter(key).unique()) <= 8 for key in report.entries)
    assert type(small) is type(model) and not small.training
    assert [(n, p.requires_grad, p.dtype) for n, p in small.named_parameters()] == [
        (n, p.requires_grad, p.dtype) for n, p in model.named_parameters()
    ]
    if name == "frozen":
        assert torch.equal(flat(small[0].state_dict()), flat(originals[1][0].state_dict()))
    for tensor in small.state_dict().values():
        tensor.zero_()
    for each, saved in zip(originals, before, strict=True):
        assert torch.equal(flat(each.state_dict()), flat(saved))
    if name != "weight norm":  # torch itself refuses to save those
        torch.save(small, file := io.BytesIO())
        assert b"priorwise" not in file.getvalue()


def test_a_normalised_row_never_becomes_all_zero():
    _, posterior = fitted("weight norm")
    for small, _ in (posterior.prune(0.01), posterior.quantize(2)):
        assert small(sequences()[0]).isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        {"family": "dirac", "factor": 0},
        {"family": pw.families.Gaussian(sigma=0.01)},
        {"family": "student-t(5)"},
        {"family": "low-rank"},
        {"random": "last"},
        {"pretrained": True},
        {"penalty": pw.KL("-abs(theta)")},
    ],
    ids=["unpenalised", "fixed scale", "student", "low rank", "last", "pretrained", "custom prior"],
)
def test_a_loaded_posterior_retrains_as_the_fitted_one_does(options, tmp_path):
    model, posterior = fitted("batch norm", epochs=2, **options)
    posterior.save(tmp_path / "posterior")
    loader = DataLoader(TensorDataset(*sequences()), batch_size=48)
    results = [
        each.quantize(4, loader, epochs=2, progress=False).model.state_dict()
        for each in (posterior, pw.load(tmp_path / "posterior", model))
    ]
    assert torch.equal(*map(flat, results))
    assert not torch.equal(results[0]["4.bias"], posterior.mean["4.bias"])


def test_batch_statistics_are_those_of_the_final_weights():
    x, y = sequences()
    small, report = fitted("batch norm")[1].prune(0.3, (x, y), epochs=0)
    variance, mean = torch.var_mean(small[0](x).detach(), dim=(0, 2))
    torch.testing.assert_close(small[1].running_mean, mean)
    torch.testing.assert_close(small[1].running_var, variance)
    assert report.epochs == 0 and small[1].momentum == 0.1
