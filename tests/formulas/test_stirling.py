"""Likelihoods with log-gammas, in float32, against SciPy in float64."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from priorwise import losses
from priorwise.formulas.stirling import remainder
from priorwise.formulas.tensors import TensorOperations
from priorwise.models.runners.dense import _OneSample


def test_the_remainder_and_its_slope():
    x = np.geomspace(1e-8, 1e3, 200)
    ops = TensorOperations(torch.float64, torch.device("cpu"))
    value, slope = remainder(ops, torch.tensor(x))
    stirling = (x - 0.5) * np.log(x) - x + np.log(2 * np.pi) / 2
    assert value.numpy() == pytest.approx(special.gammaln(x) - stirling, abs=1e-11)
    assert slope.numpy() == pytest.approx(special.psi(x) - np.log(x) + 0.5 / x, abs=1e-11, rel=1e-9)


def terms(loss, output, target, **learned):
    output, target = (torch.tensor(each, dtype=torch.float32)[None] for each in (output, target))
    found = loss.value_and_grad(_OneSample(0, output), output, target, learned)[0]
    return found[0].numpy(), output[0].double().numpy()


@pytest.mark.parametrize("size", [None, 0.01, 3.0, 1e4])
def test_counts_of_any_size_keep_their_digits(size):
    counts = np.array([0, 1, 2, 7, 8, 100, 10**4, 10**6])
    loss = losses.NegativeBinomial(size) if size else losses.Poisson()
    found, log_mean = terms(loss, np.log(counts + 0.5 + counts**0.5), counts)
    mean = np.exp(log_mean)
    law = stats.nbinom(size, size / (size + mean)) if size else stats.poisson(mean)
    assert found == pytest.approx(-law.logpmf(counts), rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("df", [0.3, 4.0, 1e6])
def test_students_t_at_any_degrees_of_freedom(df):
    found, errors = terms(
        losses.StudentT(noise=1.0), [0, 1, 30], [0, 0, 0], log_df=torch.tensor([[df]]).log()
    )
    assert found == pytest.approx(-stats.t(df).logpdf(errors), rel=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1e12, 1e20, 1e30])
def test_a_huge_concentration_gives_a_poisson_and_huge_degrees_a_normal(size, dtype):
    counts = torch.tensor([0, 3, 4_000], dtype=dtype)
    found = losses.NegativeBinomial(size)((counts + 10).log(), counts)
    assert found.numpy() == pytest.approx(-stats.poisson(counts + 10).logpmf(counts), rel=2e-3)
    found = losses.StudentT(df=size, noise=1.0)(counts / 1e3, 0 * counts)
    assert found.numpy() == pytest.approx(-stats.norm.logpdf(counts / 1e3), rel=1e-5)
