"""Checkpoints that a release wrote half way through a fit."""

import shutil

import pytest
from released import jobs
from released.fixtures import assert_answers, job_of, label, written

TOLERANCE = 2e-4  # for rounding over some hundreds of steps
pytestmark = pytest.mark.filterwarnings("ignore:The particles are not mixed")


@pytest.mark.parametrize("path", written("checkpoints", ".checkpoint", jobs.CHECKPOINTS), ids=label)
def test_a_fit_resumes_and_ends_where_it_did(path, tmp_path):
    name, states = job_of(path), []
    copy = shutil.copy(path, tmp_path)
    posterior = jobs.checkpointed(name, checkpoint=copy, resume=True, callbacks=states.append)
    assert 0.4 < states[0].epoch / states[0].epochs < 0.7
    _, y, _ = jobs.CHECKPOINTS[name]
    assert_answers(jobs.posterior_answers(posterior, y), path, tolerance=TOLERANCE)


@pytest.mark.parametrize("path", written("checkpoints", ".checkpoint", ["sweep"]), ids=label)
def test_a_sweep_resumes_and_ends_where_it_did(path, tmp_path):
    for part in path.parent.glob(f"{path.name}*"):
        shutil.copy(part, tmp_path)
    # Without its seed, a sweep that began again would end elsewhere.
    result = jobs.sweep(checkpoint=tmp_path / path.name, resume=True, seed=None)
    assert_answers(jobs.sweep_answers(result), path, tolerance=TOLERANCE)
