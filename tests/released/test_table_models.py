"""Estimators that a release saved or pickled."""

import joblib
import pytest
from released import jobs
from released.fixtures import assert_answers, job_of, label, pickled_again, unpickle, written
from sklearn.base import clone

from priorwise.tabular import load

# The fixtures were pickled under one version of scikit-learn, and the tests run under any.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def check(estimator, path):
    name = job_of(path)
    assert_answers(jobs.table_answers(name, estimator), path)
    if hasattr(estimator, "classes_"):
        assert list(estimator.classes_) == sorted(set(jobs.TARGETS[jobs.ESTIMATORS[name][1]]))


def settings(estimator):
    return {name: repr(value) for name, value in estimator.get_params().items()}


@pytest.mark.parametrize("path", written("tables", ".model", jobs.TABLE_FILES), ids=label)
def test_a_file_opens_and_saves_again(path, tmp_path):
    estimator = load(path)
    check(estimator, path)
    estimator.save(tmp_path / "again")
    check(load(tmp_path / "again"), path)


@pytest.mark.parametrize("path", written("tables", ".pickle", jobs.ESTIMATORS), ids=label)
def test_a_pickle_opens_and_is_pickled_and_saved_again(path, tmp_path):
    estimator = unpickle(path)
    for opened in (estimator, pickled_again(estimator)):
        check(opened, path)
        assert settings(opened) == settings(jobs.unfitted(job_of(path)))
    if job_of(path) in jobs.TABLE_FILES:
        assert estimator.summary() == load(path.with_suffix(".model")).summary()
        estimator.save(tmp_path / "again")
        check(load(tmp_path / "again"), path)


@pytest.mark.parametrize("path", written("tables", ".joblib", jobs.SAVED_BY_JOBLIB), ids=label)
def test_a_joblib_file_opens_and_is_dumped_again(path, tmp_path):
    estimator = joblib.load(path)
    check(estimator, path)
    joblib.dump(estimator, tmp_path / "again")
    check(joblib.load(tmp_path / "again"), path)


@pytest.mark.parametrize("path", written("tables", ".pickle", ["unfitted"]), ids=label)
def test_unfitted_estimators_keep_their_parameters_and_fit(path):
    estimators = unpickle(path)
    for name, estimator in estimators.items():
        assert settings(clone(pickled_again(estimator))) == settings(jobs.unfitted(name))
    old, new = (
        jobs.fit_table("robust", e) for e in (estimators["robust"], jobs.unfitted("robust"))
    )
    assert old.predict(jobs.NEW_ROWS) == pytest.approx(new.predict(jobs.NEW_ROWS))
