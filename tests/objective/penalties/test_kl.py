import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as td
from torch import nn

import priorwise as pw
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site


def t(*values):
    return torch.tensor(values, dtype=torch.float64).squeeze()


class Logistic(td.Distribution):
    """A user's distribution, which no catalogue knows."""

    arg_constraints = {"loc": td.constraints.real, "scale": td.constraints.positive}  # noqa: RUF012
    support = td.constraints.real

    def __init__(self, loc, scale):
        self.loc, self.scale = loc, scale
        super().__init__(loc.shape)

    def log_prob(self, value):
        z = (value - self.loc) / self.scale
        return -z - 2 * nn.functional.softplus(-z, threshold=40) - self.scale.log()


ON_THE_LINE = [
    td.Normal(t(0.5), t(0.3)),
    td.Laplace(t(0), t(0.5)),
    td.StudentT(t(3), t(0), t(0.2)),
    td.Cauchy(t(0), t(0.1)),
    td.MixtureSameFamily(td.Categorical(t(0.3, 0.7)), td.Normal(t(0, 1), t(0.01, 1))),
    pw.priors.GeneralisedNormal(0.7, 0.5),
    pw.priors.SpikeAndSlab(0.3, 0.01),
    pw.priors.Horseshoe(0.5),
    pw.priors.Periodic(0.5, 2),
    Logistic(t(0.2), t(0.5)),
]
ON_THE_POSITIVES = [
    td.Gamma(t(2), t(3)),
    td.LogNormal(t(0), t(1)),
    td.HalfCauchy(t(1)),
    td.InverseGamma(t(2), t(1)),
    td.Weibull(t(1), t(1.5)),
]
TWINS = {
    "gaussian": stats.norm(0.3, 0.4),
    "laplace": stats.laplace(0.3, 0.4),
    "uniform": stats.uniform(-0.1, 0.8),
    "lognormal": stats.lognorm(0.4, scale=0.3),
}


def direct(prior, q):
    low, high = q.ppf(1e-14), q.isf(1e-14)
    graded = np.geomspace(1e-13, 0.1, 80)
    edges = np.concatenate([np.linspace(low, high, 600), graded, -graded, [0, 0.3]])
    edges = np.unique(edges.clip(low, high))
    nodes, weights = np.polynomial.legendre.leggauss(12)
    half = np.diff(edges)[:, None] / 2
    theta = edges[:-1, None] + half * (1 + nodes)
    gap = q.logpdf(theta) - prior.log_prob(torch.tensor(theta)).numpy()
    return (q.pdf(theta) * gap * half * weights).sum()


@pytest.mark.parametrize(
    ("prior", "family"),
    [(p, f) for p in ON_THE_LINE for f in ("gaussian", "laplace", "uniform")]
    + [(p, "lognormal") for p in ON_THE_POSITIVES],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_the_value_is_the_true_kl(prior, family):
    found = pw.KL(prior)(0.3, 0.4, family)
    assert float(found) == pytest.approx(direct(prior, TWINS[family]), abs=1e-7)


@pytest.mark.parametrize("prior", ON_THE_LINE, ids=lambda x: type(x).__name__)
def test_gradients_match_differences_and_float32_stays_finite(prior):
    penalty = pw.KL(prior)
    inputs = t(0.0, 0.013, -2.0).requires_grad_(), t(0.5, 0.02, 0.1).requires_grad_()
    assert torch.autograd.gradcheck(penalty, inputs, atol=1e-6, rtol=1e-6)
    grid = torch.meshgrid(
        torch.tensor([-1e3, 0, 1e-4, 1e3]), torch.logspace(-8, 3, 5), indexing="ij"
    )
    mu, sigma = (x.clone().requires_grad_() for x in grid)
    value = penalty(mu, sigma)
    assert all(x.isfinite().all() for x in (value, *torch.autograd.grad(value.sum(), (mu, sigma))))
    assert (value >= 0).all()


def test_formulas_take_the_fused_path_and_other_distributions_do_not():
    site = Site("w", (3,))
    forms = [pw.KL(prior).form(pw.families.Gaussian(), site) for prior in ON_THE_LINE]
    assert [form is None for form in forms] == [False] * 9 + [True]


@pytest.mark.parametrize("kind", [td.Cauchy, Logistic])
def test_parameters_can_differ_from_weight_to_weight(kind):
    loc, scale, mu, sigma = t(0, 1, -2), t(0.1, 1, 3), t(0.3, 0.2, 0.1), t(0.4, 0.5, 0.6)
    alone = torch.stack([pw.KL(kind(loc[i], scale[i]))(mu[i], sigma[i]) for i in range(3)])
    penalty = pw.KL(td.Independent(kind(loc, scale), 1))
    q = Block(pw.families.Gaussian(), (Site("w", (2, 3)),), mu.repeat(2), sigma.repeat(2))
    torch.testing.assert_close(penalty(mu, sigma), alone)
    torch.testing.assert_close(penalty.value(q), 2 * alone.sum())


def test_a_transformed_distribution_with_an_inverse_transform():
    prior = td.TransformedDistribution(td.LogNormal(t(1), t(2)), td.ExpTransform().inv)
    expected = td.kl_divergence(td.Normal(t(0.3), t(0.4)), td.Normal(t(1), t(2)))
    torch.testing.assert_close(pw.KL(prior)(0.3, 0.4), expected)


def test_a_formula_is_normalised_where_the_family_lives():
    expected = pw.KL(td.Exponential(t(2)))(0.3, 0.4, "lognormal")
    torch.testing.assert_close(pw.KL("-2*theta")(0.3, 0.4, "lognormal"), expected)
    assert pw.KL("-2*theta").is_proper_kl(Site("w", (), positive=True))
    assert not pw.KL("-2*theta").is_proper_kl(Site("w", ()))


def test_a_point_pays_the_negative_log_density():
    found = pw.KL(td.Exponential(t(2)))(t(0.5, -1), family="dirac")
    assert found.tolist() == pytest.approx([1 - np.log(2), np.inf])


def test_a_bounded_scale_admits_a_prior_that_diverges_at_larger_ones():
    with pytest.raises(ObjectiveError, match="diverges"):
        pw.KL("-cosh(theta)")(0.0, 0.5, "laplace")
    found = pw.KL("-cosh(theta)")(0.0, family=pw.families.Laplace(sigma=0.5))
    log_normaliser = np.log(2 * 0.42102443824070834)  # 2 K_0(1)
    assert float(found) == pytest.approx(4 / 3 - 1 + log_normaliser, abs=1e-7)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (td.Gamma(2.0, 1.0), "family='lognormal'"),
        (td.Weibull(1.0, 1.0), "family='lognormal'"),
        (td.Uniform(-1.0, 1.0), "soft edges"),
        (td.TransformedDistribution(td.Exponential(1.0), td.AffineTransform(0, 2)), "no log_prob"),
        ("-norm(theta)", "Grouped"),
    ],
)
def test_a_prior_that_does_not_suit_the_family_is_refused(prior, message):
    with pytest.raises(ObjectiveError, match=message):
        pw.KL(prior)(0.0, 1.0)


def test_a_prior_known_only_by_log_prob_trains_like_its_formula():
    torch.manual_seed(0)
    x = torch.randn(40, 2)
    data, model = (x, x @ torch.tensor([[1.0], [-0.5]])), nn.Linear(2, 1)
    fits = [
        pw.fit(
            model,
            data,
            loss=pw.losses.Gaussian(noise=1.0),
            penalty=pw.KL(prior),
            epochs=300,
            seed=0,
        )
        for prior in (Logistic(t(0), t(0.1)), "-2*log(cosh(5*theta))")
    ]
    torch.testing.assert_close(*(fit.mean["weight"] for fit in fits), atol=0.04, rtol=0)
    torch.testing.assert_close(*(fit.std["weight"] for fit in fits), atol=0, rtol=0.2)
