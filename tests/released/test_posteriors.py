"""Posteriors that a release saved or pickled."""

import pytest
from released import jobs
from released.fixtures import assert_answers, job_of, label, pickled_again, unpickle, written

import priorwise as pw


def load(path, name):
    model, _, options = jobs.POSTERIORS[name]
    return pw.load(path, model(), loss=options["loss"] if name in jobs.OWN_LOSS else None)


def check(posterior, path):
    _, y, _ = jobs.POSTERIORS[job_of(path)]
    assert_answers(jobs.posterior_answers(posterior, y), path)


@pytest.mark.parametrize("path", written("posteriors", ".posterior", jobs.POSTERIORS), ids=label)
def test_a_file_opens_and_saves_again(path, tmp_path):
    posterior = load(path, job_of(path))
    check(posterior, path)
    posterior.save(tmp_path / "again")
    check(load(tmp_path / "again", job_of(path)), path)


@pytest.mark.parametrize("path", written("posteriors", ".pickle", jobs.POSTERIORS), ids=label)
def test_a_pickle_opens_and_is_pickled_and_saved_again(path, tmp_path):
    posterior = unpickle(path)
    check(posterior, path)
    check(pickled_again(posterior), path)
    posterior.save(tmp_path / "again")
    check(load(tmp_path / "again", job_of(path)), path)
