import io
import subprocess
import sys

import numpy as np
import pytest
import torch

import priorwise as pw
from priorwise import calculus
from priorwise.errors import ObjectiveError
from priorwise.plots import plot_analysis


def drawn(axes):
    return {line.get_label(): line.get_xydata().T for line in axes.lines}


def test_weight_decay_beside_its_repair():
    by_mu, by_sigma, prior = plot_analysis(calculus.analyse("mu**2/2")).axes
    for mu, value in drawn(by_mu).values():
        np.testing.assert_allclose(value, mu**2 / 2, atol=1e-3)
    sigma, value = drawn(by_sigma)["repair"]
    np.testing.assert_allclose(value, sigma**2 / 2 - np.log(sigma) - 0.5, atol=1e-2)
    assert not drawn(by_sigma)["penalty"][1].any()
    ((theta, density),) = drawn(prior).values()
    np.testing.assert_allclose(density, np.exp(-(theta**2) / 2), atol=1e-6)


def test_a_multivariate_normal_prior_is_cut_along_its_first_weight():
    normal = torch.distributions.MultivariateNormal(torch.ones(2), 1 + torch.eye(2))
    ((theta, density),) = drawn(pw.explain(pw.KL(normal)).plot().axes[-1]).values()
    cut = normal.log_prob(torch.tensor([[first, 0] for first in theta]).float())
    np.testing.assert_allclose(density, (cut - cut.max()).exp(), atol=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "uniform", "student-t(5)", "lognormal", "gamma"])
def test_a_kl_without_a_closed_form_is_drawn_at_its_value(family):
    penalty = pw.KL("-2*log(1 + theta**2)")
    axes = pw.explain(penalty, family).plot().axes[0]
    mu, value = drawn(axes)["penalty"]
    expected = penalty(torch.tensor(mu), float(axes.get_title().split("= ")[1][:-1]), family)
    np.testing.assert_allclose(value, expected - expected.min(), atol=0.02)


@pytest.mark.parametrize(
    ("arguments", "panels"),
    [
        (("abs(mu)", "dirac"), 2),
        (("mu**4", "gaussian", 1.0), 2),
        (("-cos(2*mu)",), 3),
        (("norm(mu)",), 3),
        (("exp(mu**4) - log(sigma)",), 2),
        ((lambda mu, sigma: np.abs(mu.numpy()),), 3),
        ((pw.KL(torch.distributions.Weibull(1.0, 2.0)), "lognormal"), 3),
    ],
)
def test_every_kind_of_result_is_drawn(arguments, panels):
    figure = pw.explain(*arguments).plot()
    figure.savefig(io.BytesIO(), dpi=20)
    assert len(figure.axes) == panels
    assert all(np.isfinite(y).any() for axes in figure.axes for _, y in drawn(axes).values())


def test_a_symbolic_constant_is_refused():
    with pytest.raises(ObjectiveError, match="lambda has no value"):
        plot_analysis(calculus.analyse("lambda*mu**2"))


def test_plots_import_neither_torch_nor_pyplot():
    code = "import sys, priorwise.plots; print({'torch', 'matplotlib.pyplot'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
