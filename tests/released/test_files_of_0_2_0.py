"""Files that priorwise 0.2.0 wrote: each job's checkpoint, half way, and its finished posterior."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from problems import fit, flat, mlp
from torch.distributions import StudentT
from torch.testing import assert_close

import priorwise as pw

FOLDER = Path(__file__).parent / "0.2.0"
EPOCHS = 400
# Exact in binary, since a checkpoint holds a checksum of its data.
X = (torch.arange(360).view(120, 3) ** 2 % 17 - 8) / 8
LABELS, QUANTITIES = (X[:, 0] > X[:, 1]).long(), X[:, :1] - X[:, 1:2] * X[:, 2:]
JOBS = {
    "default": ((3, 4, 2), LABELS, {}),
    "student": ((3, 4, 1), QUANTITIES, {"penalty": pw.KL(StudentT(3.0)), "family": "laplace"}),
    "full": ((3, 1), QUANTITIES, {"penalty": pw.KL("-theta**2/2"), "family": "full"}),
    "particles": ((3, 4, 1), QUANTITIES, {"family": pw.Particles(3)}),
}


def run(name, **options):
    widths, y, choices = JOBS[name]
    return fit(mlp(*widths), (X, y), epochs=EPOCHS, **choices, **options)


@pytest.mark.parametrize("name", JOBS)
def test_a_posterior_opens_whole(name):
    widths, y, _ = JOBS[name]
    posterior = pw.load(FOLDER / f"{name}.posterior", mlp(*widths))
    then = safetensors.torch.load_file(FOLDER / "answers.tensors")
    assert_close(flat(posterior.mean), then[f"{name} mean"])
    assert_close(flat(posterior.std), then[f"{name} std"])
    assert_close(
        posterior.predict(X, 4096).log_prob(y), then[f"{name} scores"], atol=0.05, rtol=0.05
    )
    assert posterior.history[-1].epoch == EPOCHS


@pytest.mark.parametrize("name", JOBS)
def test_a_checkpoint_resumes(name, tmp_path):
    path, epochs = shutil.copy(FOLDER / f"{name}.checkpoint", tmp_path), []
    resumed = run(name, checkpoint=path, resume=True, callbacks=lambda s: epochs.append(s.epoch))
    widths, y, _ = JOBS[name]
    finished = pw.load(FOLDER / f"{name}.posterior", mlp(*widths))
    assert min(epochs) > EPOCHS // 2
    assert resumed.history[:50] == finished.history[:50]
    scores = [posterior.evaluate((X, y))["nll"] for posterior in (resumed, finished)]
    assert scores[0] == pytest.approx(scores[1], abs=0.1)
