"""Saving and loading."""

import copy
import json
import os
import pickle

import pytest
import safetensors.torch
import torch
from problems import blobs, fit, mlp
from torch import nn

import priorwise as pw
from priorwise._util.archive import Archive, Format
from priorwise.errors import FileError
from priorwise.posterior import files

X, Y = blobs()


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))


@pytest.fixture
def saved(tmp_path):
    fit(network(), (X, Y), epochs=2).save(tmp_path / "posterior")
    return tmp_path / "posterior"


def rewrite(path, change):
    """Changes a file as a faulty writer would, with a checksum to match."""
    header, tensors = Format("priorwise", 3, 3, "").decode(path.read_bytes(), path)
    change(header, tensors)
    Format("priorwise", header["version"], 3, "").write(path, Archive(header, tensors))


@pytest.mark.parametrize(
    "family",
    [
        "gaussian",
        "dirac",
        pw.families.StudentT(7, max_sigma=0.3),
        pw.families.FromDensity("max(1 - abs(z), 0)"),
        {"3": "full", "0": pw.families.LowRank(2), "1": "dirac"},
    ],
    ids=str,
)
@pytest.mark.parametrize("y", [Y, X[:, :3]], ids=["labels", "quantities"])
def test_a_loaded_posterior_predicts_the_same(tmp_path, family, y):
    posterior = fit(network(), (X, y), family=family, validation=(X, y), epochs=3)
    posterior.save(tmp_path / "posterior")
    loaded = pw.load(tmp_path / "posterior", network(seed=1))
    for twin in (loaded, pickle.loads(pickle.dumps(posterior)), copy.deepcopy(posterior)):
        assert torch.equal(twin.predict(X).log_prob(y), posterior.predict(X).log_prob(y))
        assert twin.record == posterior.record
        assert str(twin) == str(posterior)


def test_loading_leaves_the_model_as_it_was(saved):
    model = network(seed=1)
    before = copy.deepcopy(model.state_dict())
    pw.load(saved, model)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_a_version_1_file_opens(tmp_path):
    """Written from the format's description, so that a change to the writer cannot hide one."""
    sites = [
        {
            "name": "weight",
            "shape": [1, 2],
            "centre": 0.0,
            "spread": 0.7,
            "positive": False,
            "gain": 1.0,
        }
    ]
    header = {
        "version": 1,
        "members": None,
        "model": {"shapes": {"weight": [1, 2]}, "frozen": {}, "layers": {"": "Linear"}},
        "blocks": [{"family": {"type": "Gaussian", "settings": {"sigma": None}}, "sites": sites}],
        "loss": {"type": "Gaussian", "settings": {"noise": None}},
        "record": {"penalty": "KL(FanIn())", "factor": 1.0, "rows": 9, "epochs": 1, "seed": 0}
        | {"target_axes": 1, "best_epoch": 1, "history": [[1, 0.5, None]], "elbo": -3.0}
        | {"ending": "completed", "inputs": 1, "columns": []},
    }
    tensors = {"mu/weight": [[1.0, 2.0]], "sigma/weight": [[0.3, 0.4]], "learned/log_noise": [0.0]}
    tensors = {name: torch.tensor(values) for name, values in tensors.items()}
    safetensors.torch.save_file(tensors, tmp_path / "old", {"priorwise": json.dumps(header)})
    prediction = pw.load(tmp_path / "old", nn.Linear(2, 1, bias=False)).predict([[1.0, 1.0]], 4000)
    assert prediction.mean.item() == pytest.approx(3)
    assert prediction.std.item() == pytest.approx(1.25**0.5, rel=0.02)


@pytest.mark.parametrize("kept", [0.0, 0.001, 0.3, 0.999])
def test_a_truncated_file_is_refused(saved, kept):
    saved.write_bytes(saved.read_bytes()[: int(kept * saved.stat().st_size)])
    with pytest.raises(FileError, match="truncated"):
        pw.load(saved, network())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(version=4), "Upgrade"),
        (lambda header, _: header["loss"].update(type="__class__"), "has no '__class__'"),
        (lambda header, _: header.pop("blocks"), "damaged"),
        (lambda _, tensors: tensors.pop("sigma/0.bias"), "damaged"),
        (lambda _, tensors: tensors["mu/0.bias"].fill_(torch.nan), "not finite"),
    ],
)
def test_a_changed_file_is_refused(saved, change, message):
    rewrite(saved, change)
    with pytest.raises(FileError, match=message):
        pw.load(saved, network())


def test_other_files_are_refused_and_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Trap(), tmp_path / "pickled")
    safetensors.torch.save_file({"weight": torch.zeros(2)}, tmp_path / "weights")
    cases = {"pickled": "not a saved posterior", "weights": "no posterior", "none": "Cannot read"}
    for name, message in cases.items():
        with pytest.raises(FileError, match=message):
            pw.load(tmp_path / name, network())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.__setitem__(3, nn.Linear(6, 5)), r"'3.weight' has shape \(3, 6\)"),
        (lambda model: model.__setitem__(2, nn.Tanh()), "was a ReLU but here is a Tanh"),
        (lambda model: model.append(nn.Linear(3, 3)), "which the file lacks"),
        (lambda model: model.pop(3), "which this model lacks"),
    ],
)
def test_a_file_for_another_model_is_refused(saved, change, message):
    model = network()
    change(model)
    with pytest.raises(FileError, match=message):
        pw.load(saved, model)


def test_frozen_weights_must_be_the_same(tmp_path):
    model = mlp(4, 6, 3)
    model[0].requires_grad_(False)
    posterior = fit(model, (X, Y), epochs=1)
    posterior.save(tmp_path / "posterior")
    loaded = pw.load(tmp_path / "posterior", mlp(4, 6, 3))
    assert torch.equal(loaded.predict(X).probs, posterior.predict(X).probs)
    assert (
        pw.load(tmp_path / "posterior", mlp(4, 6, 3).bfloat16()).predict(X).probs.isfinite().all()
    )
    with pytest.raises(FileError, match=r"frozen parameter '0\.weight'"):
        pw.load(tmp_path / "posterior", mlp(4, 6, 3, seed=1))


def test_a_failed_write_leaves_the_old_file_whole(saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    before, other = saved.read_bytes(), fit(network(), (X, Y), epochs=1)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(FileError, match="No space left"):
        other.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_bytes_stand_in_for_a_file(saved):
    posterior = pw.load(saved, network())
    content = files.encode(posterior.contents)
    saved.write_bytes(content)
    for twin in pw.load(saved, network(1)), pw.Posterior(files.decode(content, "", network(1))):
        assert torch.equal(twin.predict(X).probs, posterior.predict(X).probs)
    for damaged in b"", content[:20], content[:-1]:
        with pytest.raises(FileError, match="the archive is truncated"):
            files.decode(damaged, "the archive", network())
    with pytest.raises(FileError, match="no posterior"):
        files.decode(safetensors.torch.save({"x": X}), "the archive", network())


def test_a_loaded_summary_lists_the_losses_parameters_in_the_same_order(tmp_path):
    posterior = fit(network(), (X, X[:, :3]), loss=pw.losses.StudentT(df=None), epochs=1)
    posterior.save(tmp_path / "posterior")
    assert len(posterior.learned) == 2
    assert str(pw.load(tmp_path / "posterior", network())) == str(posterior)
