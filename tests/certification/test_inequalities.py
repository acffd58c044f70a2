"""The inequalities of a certificate, against SciPy and against simulation."""

import math

import numpy as np
import pytest
from scipy import stats

from priorwise.certification import bounds


@pytest.mark.parametrize(("risk", "budget"), [(0, 0.1), (0.02, 1e-3), (0.5, 0.3), (0.9, 0.01)])
def test_the_kl_is_inverted_upwards(risk, budget):
    found = bounds.kl_inverse(risk, budget)
    assert found > risk
    assert stats.entropy([risk, 1 - risk], [found, 1 - found]) == pytest.approx(budget)


def test_a_hopeless_bound_is_1():
    assert bounds.kl_inverse(1.0, 0.1) == bounds.pac_bayes_bound(0.1, math.inf, 100, 0.05) == 1
    assert bounds.held_out_bound(1.0, 10, 0.05, is_binary=True) == 1


def test_the_pac_bayes_bound_of_a_perfect_fit_has_a_closed_form():
    expected = 1 - (0.05 / (2 * 10) * math.exp(-3)) ** (1 / 100)
    assert bounds.pac_bayes_bound(0.0, 3.0, 100, 0.05) == pytest.approx(expected)


def test_the_factor_is_the_ratio_of_the_bounds_slopes():
    def bound(risk, kl):
        return bounds.pac_bayes_bound(risk, kl, 500, 0.05)

    here, step = bound(0.1, 7), 1e-6
    per_nat, per_mistake = bound(0.1, 7 + step) - here, bound(0.1 + step / 500, 7) - here
    assert bounds.factor_of_bound(0.1, here) == pytest.approx(per_nat / per_mistake, rel=1e-3)


def test_the_held_out_bound_is_the_binomial_tail():
    exact = bounds.held_out_bound(7 / 300, 300, 0.05, is_binary=True)
    assert stats.binom.cdf(7, 300, exact) == pytest.approx(0.05)
    assert exact < bounds.held_out_bound(7 / 300, 300, 0.05, is_binary=False)


@pytest.mark.parametrize("trials", [1, 32])
def test_the_monte_carlo_bound_holds_for_unlike_values(trials):
    generator = np.random.default_rng(0)
    means = generator.beta(0.5, 5, 200)
    samples = generator.binomial(trials, means, (500, 200)) / trials
    found = np.array([bounds.mean_bound(values, 0.2) for values in samples])
    assert (found < means.mean()).mean() <= 0.2
    assert found.mean() < means.mean() + (0.07 if trials == 1 else 0.03)
