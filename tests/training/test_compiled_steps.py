"""Steps in machine code, against the same steps taken one at a time on tensors."""

import pytest
import torch
from problems import blobs, mlp
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise.engine import step
from priorwise.kernels import CompilationError, recording
from priorwise.models.runners import compiled


def numbers(rows=50):
    x = torch.randn(rows, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return x, x[:, :3].sin()


def labels(rows=50):
    x, y = blobs(rows)
    return x.double(), y


def fitted(data, **choices):
    torch.manual_seed(0)
    usual = {"family": "gaussian", "factor": 0.5, "epochs": 6, "batch_size": 16, "seed": 0}
    return pw.fit(mlp(4, 5, 3).double(), data, **usual | choices)


def assert_same(found, expected, tolerance=1e-9):
    for own, other in zip(found.blocks, expected.blocks, strict=True):
        assert_close((own.mu, own.sigma), (other.mu, other.sigma), rtol=tolerance, atol=tolerance)
    assert_close(*([epoch.loss for epoch in each.history] for each in (found, expected)))


@pytest.fixture
def replays(monkeypatch):
    """Makes even the shortest fit compile, and collects the steps of each call."""
    found, replay = [], recording.Recording.replay

    def counted(self, steps, *others):
        found.append(steps)
        replay(self, steps, *others)

    monkeypatch.setattr(recording.Recording, "replay", counted)
    monkeypatch.setattr(step, "_FEWEST_JIT_STEPS", 0)
    return found


def on_tensors(monkeypatch):
    monkeypatch.setattr(step, "_FEWEST_JIT_STEPS", 10**9)


WEIGHTS = torch.rand(2, 50, generator=torch.Generator().manual_seed(0))
JOBS = {
    "labels": (labels, {}),
    "a learned noise": (numbers, {}),
    "draws": (numbers, {"draws": 4}),
    "members that share their noise": (numbers, {"members": 2, "draws": 2}),
    "weights for each member": (labels, {"members": 2, "draws": 2, "sample_weight": WEIGHTS}),
    "particles": (numbers, {"family": pw.Particles(3)}),
    "columns that are not contiguous": (lambda: (numbers()[0].T.contiguous().T, numbers()[1]), {}),
}


@pytest.mark.parametrize("name", JOBS)
def test_an_epoch_is_one_call_with_the_same_result(name, replays, monkeypatch):
    data, choices = JOBS[name]
    found = fitted(data(), **choices)
    assert sum(replays) == 24 and max(replays) == 4
    on_tensors(monkeypatch)
    assert_same(found, fitted(data(), **choices))


@pytest.mark.parametrize("case", ["loader", "autograd update", "mixture"])
def test_the_pass_alone_is_compiled_where_python_is_needed(case, replays, monkeypatch):
    data = DataLoader(TensorDataset(*labels()), batch_size=24) if case == "loader" else labels()
    choices = {
        "loader": {"batch_size": None},
        "autograd update": {"family": "full"},
        "mixture": {"loss": pw.losses.Predictive(pw.losses.Categorical())},
    }[case]
    found = fitted(data, **choices)
    assert set(replays) == {1}
    on_tensors(monkeypatch)
    assert_same(found, fitted(data, **choices))


def test_epochs_of_one_batch_run_together(replays, monkeypatch):
    choices = {"batch_size": 50, "epochs": 500, "lr": 1e-3}
    found = fitted(numbers(), **choices)
    assert sum(replays) == 500 and max(replays) == 4  # every fifth is scored
    on_tensors(monkeypatch)
    assert_same(found, fitted(numbers(), **choices), tolerance=1e-7)


def test_labels_are_converted_once_in_an_epoch(replays, monkeypatch, tmp_path):
    calls, original = [], compiled.Columns.of
    monkeypatch.setattr(compiled.Columns, "of", lambda *both: calls.append(1) or original(*both))
    fitted(labels(), checkpoint=tmp_path / "run")
    assert (len(replays), len(calls)) == (24, 6)


def test_a_divergence_stops_at_the_same_step(replays, monkeypatch):
    def message():
        with pytest.raises(pw.errors.DivergenceError) as caught:
            fitted(numbers(), lr=1e200, family="dirac")
        return str(caught.value)

    found = message()
    assert replays
    on_tensors(monkeypatch)
    assert found == message()


@pytest.mark.parametrize("members", [None, 3], ids=["each call shared", "members apart"])
def test_the_number_of_threads_changes_nothing(members, replays, monkeypatch):
    monkeypatch.setattr(compiled, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(compiled, "_WORK_PER_SHARING_THREAD", 1)
    monkeypatch.setattr("priorwise.engine.hooks.threads._MOST_WORK", 0)
    choices = {"members": members, "batch_size": 300, "epochs": 2}
    expected, threads = fitted(numbers(600), **choices), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert_same(fitted(numbers(600), **choices), expected, tolerance=1e-13)
    finally:
        torch.set_num_threads(threads)


def test_torch_takes_over_if_llvm_fails(replays, monkeypatch):
    def fail(*_):
        raise CompilationError

    expected = fitted(numbers())
    monkeypatch.setattr(recording, "_compiled", fail)
    assert_same(fitted(numbers()), expected)
