"""A pickled posterior holds versioned state under public names."""

import io
import pickle

import pytest
import torch
from problems import fit, mlp
from torch import nn

import priorwise as pw
from priorwise.errors import FileError

X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


def line(x, slope, scale):
    return scale * x @ slope


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(1, 1, batch_first=True)

    def forward(self, x):
        return self.rnn(x[..., None])[0][:, -1]


class NameRecorder(pickle.Unpickler):
    def __init__(self, value):
        super().__init__(io.BytesIO(pickle.dumps(value)))
        self.modules = set()

    def find_class(self, module, name):
        self.modules.add(module)
        return super().find_class(module, name)


MODELS = {
    "network": lambda: mlp(3, 4, 1),
    "recurrent": Recurrent,
    "statistical": lambda: pw.Model(line, slope=torch.zeros(3), scale=pw.Positive(1.0)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_pickle_names_no_private_module(name):
    posterior = fit(MODELS[name](), (X, X[:, 0]), family="gaussian", epochs=2)
    expected = posterior.predict(X).std  # which fills the caches
    posterior.note = "mine"
    unpickler = NameRecorder((posterior, pw.Positive(2.0)))
    twin, positive = unpickler.load()
    ours = {module for module in unpickler.modules if module.startswith("priorwise")}
    assert ours <= {"priorwise", "priorwise._util.pickling"}
    assert torch.equal(twin.predict(X).std, expected)
    assert (twin.record, twin.note, positive) == (posterior.record, "mine", pw.Positive(2.0))


def test_a_models_function_may_be_a_module():
    twin = pickle.loads(pickle.dumps(pw.Model(nn.Identity(), a=1.0)))
    assert [type(child) for child in twin.children()] == [nn.Identity]


def test_a_later_version_is_refused():
    rebuild, arguments, state = fit(mlp(3, 1), (X, X[:, 0]), epochs=0).__reduce__()
    with pytest.raises(FileError, match="Upgrade priorwise"):
        rebuild(*arguments).__setstate__(state | {"version": state["version"] + 1})
