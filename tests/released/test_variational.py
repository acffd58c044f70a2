"""Variational modules that a release saved, as state dicts or whole, three steps into training."""

import pytest
import torch
from released import jobs
from released.fixtures import assert_answers, job_of, label, pickled_again, unpickle, written
from torch.testing import assert_close


def files(suffix, names=jobs.VARIATIONALS):
    return pytest.mark.parametrize("path", written("variationals", suffix, names), ids=label)


def saved_state(path):
    return torch.load(path.with_name(f"{job_of(path)}.state.pt"), weights_only=True)


def saved_optimiser(bnn, path):
    optimiser = jobs.optimiser_for(job_of(path), bnn)
    optimiser.load_state_dict(saved_state(path)["optimiser"])
    return optimiser


def check_and_train_on(bnn, optimiser, path):
    assert_answers(jobs.variational_answers(bnn), path)
    jobs.train(bnn, optimiser)
    assert_answers(jobs.variational_answers(bnn), path, f"{job_of(path)} later", tolerance=1e-4)


@files(".state.pt")
def test_a_state_dict_loads_with_its_optimiser(path):
    bnn = jobs.variational(job_of(path))
    bnn.load_state_dict(saved_state(path)["module"])
    check_and_train_on(bnn, saved_optimiser(bnn, path), path)


@files(".pickle")
def test_a_pickle_opens_and_is_pickled_again(path):
    bnn = unpickle(path)
    for opened in (bnn, pickled_again(bnn)):
        check_and_train_on(opened, saved_optimiser(opened, path), path)


@files(".pickle", jobs.SAVED_WHOLE)
def test_a_pickle_takes_and_gives_state_dicts(path):
    bnn, new = unpickle(path), jobs.variational(job_of(path))
    new.load_state_dict(bnn.state_dict())
    assert_answers(jobs.variational_answers(new), path)
    jobs.train(bnn, jobs.optimiser_for(job_of(path), bnn))
    bnn.load_state_dict(saved_state(path)["module"])
    assert_answers(jobs.variational_answers(bnn), path)


@files(".pickle", ["options"])
def test_pickled_penalties_priors_and_families_mean_the_same(path):
    for name, options in pickled_again(unpickle(path)).items():
        bnn = jobs.variational(name, options)
        jobs.train(bnn, jobs.optimiser_for(name, bnn))
        assert_answers(jobs.variational_answers(bnn), path, name, tolerance=1e-4)


@pytest.mark.parametrize("path", written("penalties", ".pickle", jobs.PENALTIES), ids=label)
def test_a_pickled_penalty_keeps_its_value(path):
    assert_answers(jobs.penalty_answers(pickled_again(unpickle(path))), path, tolerance=1e-4)


@files(".untrained.pt", jobs.SAVED_WHOLE)
def test_an_untrained_module_trains(path):
    bnn = torch.load(path, weights_only=False)
    jobs.train(bnn, jobs.optimiser_for(job_of(path), bnn))
    assert_answers(jobs.variational_answers(bnn), path, tolerance=1e-4)


@files(".with-optimiser.pt", jobs.SAVED_WHOLE)
def test_an_optimiser_saved_with_its_module_still_trains_it(path):
    pair = torch.load(path, weights_only=False)
    for bnn, optimiser in (pair, pickled_again(pair)):
        check_and_train_on(bnn, optimiser, path)


@files(".pickle", ["before-backward"])
def test_a_module_pickled_before_its_backward_pass_trains(path):
    bnn = unpickle(path)
    jobs.train(bnn, jobs.optimiser_for("default", bnn))
    assert_answers(jobs.variational_answers(bnn), path, "default", tolerance=1e-4)


@files(".posterior.pickle", jobs.SAVED_WHOLE)
def test_the_pickled_posterior_of_a_module_opens(path):
    then = pickled_again(unpickle(path))
    now = unpickle(path.with_name(f"{job_of(path)}.pickle")).posterior()
    assert_close((then.mean, then.std), (now.mean, now.std))
    assert_close(then.predict(jobs.X).mean, now.predict(jobs.X).mean)
