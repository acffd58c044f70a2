"""Finds the files that each release wrote, and compares answers with those that it gave."""

import pickle
from functools import cache
from pathlib import Path

import safetensors.torch
from torch.testing import assert_close

RELEASES = ("0.3.0",)
FOLDER = Path(__file__).parent


def written(kind, suffix, names):
    """The files of these jobs, in each release that had the job."""
    paths = [FOLDER / release / kind / f"{name}{suffix}" for release in RELEASES for name in names]
    found = [path for path in paths if path.exists()]
    assert {job_of(path) for path in found} == set(names), "Some job has no fixture."
    return found


def job_of(path):
    return path.name.partition(".")[0]


def label(path):
    return f"{path.parent.parent.name}-{job_of(path)}"


def unpickle(path):
    return pickle.loads(path.read_bytes())


def pickled_again(value):
    return pickle.loads(pickle.dumps(value))


@cache
def _answers(folder):
    return safetensors.torch.load_file(folder / "answers.tensors")


def assert_answers(now, path, name=None, tolerance=1e-5):
    """Compares with what the release answered, allowing for another CPU's rounding."""
    prefix = f"{name or job_of(path)}/"
    then = {
        key.removeprefix(prefix): tensor
        for key, tensor in _answers(path.parent).items()
        if key.startswith(prefix)
    }
    assert then
    now = {key: now[key] for key in then}
    assert_close(now, then, atol=tolerance, rtol=10 * tolerance, equal_nan=True)
