"""Models whose priors are distributions, and whose function returns the likelihood."""

import copy
import pickle

import pytest
import torch
from problems import fit
from scipy import stats
from torch import distributions as d
from torch.distributions import HalfCauchy, HalfNormal, Normal, constraints

import priorwise as pw
from priorwise.errors import DataError, ModelError, ObjectiveError

EFFECT = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
ERROR = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])


def likelihood(school, error, effect):
    return Normal(effect[school], error)


def population(mu, tau):
    return Normal(mu, tau).expand([8])


def schools():
    return pw.Model(likelihood, mu=Normal(0, 5), tau=HalfCauchy(5), effect=population)


def exact_schools(error):
    """The masses of a grid of tau, with mu and the effects integrated out, and mu given tau."""
    tau = torch.linspace(-9, 6, 3_000, dtype=torch.float64).exp()
    covariance = 25 + torch.diag_embed(tau[:, None] ** 2 + error**2)
    marginal = d.MultivariateNormal(torch.zeros(8).double(), covariance).log_prob(EFFECT.double())
    values = marginal + HalfCauchy(5).log_prob(tau) + (tau * 15 / 2_999).log()
    precisions = 1 / (tau[:, None] ** 2 + error**2)
    variance = 1 / (precisions.sum(1) + 1 / 25)
    return tau, values, variance * (precisions * EFFECT).sum(1), variance


@pytest.fixture(scope="module")
def fitted():
    return fit(schools(), (torch.arange(8), ERROR, EFFECT))


@pytest.mark.parametrize("scale", [1.0, 1e-3], ids=["weak data", "strong data"])
def test_funnels_need_no_care(scale):
    posterior = fit(schools(), (torch.arange(8), scale * ERROR, EFFECT))
    tau, values, mean, variance = exact_schools(scale * ERROR)
    masses = values.softmax(0)
    for name, first, second in (("tau", tau, tau**2), ("mu", mean, mean**2 + variance)):
        sd = (masses @ second - (masses @ first) ** 2).sqrt()
        assert abs(posterior.mean[name] - masses @ first) < 0.1 * sd
        assert posterior.std[name].item() == pytest.approx(float(sd), rel=0.1)
    assert posterior.elbo == pytest.approx(float(values.logsumexp(0)), abs=0.1)
    assert posterior.diagnostics.mixed


def test_a_new_group_is_drawn_from_the_population(fitted):
    tau, values, mean, variance = exact_schools(ERROR)
    masses = values.softmax(0)
    sd = (masses @ (tau**2 + mean**2 + variance) - (masses @ mean) ** 2).sqrt()
    prediction = fitted.predict((torch.tensor([0, 8, 11, 11]), torch.ones(4)), 4_096)
    assert prediction.model_std[0].item() == pytest.approx(fitted.std["effect"][0].item(), rel=0.05)
    assert prediction.model_std[1:] == pytest.approx([float(sd)] * 3, rel=0.1)
    assert torch.equal(prediction.outputs[:, 2], prediction.outputs[:, 3])
    assert not torch.equal(prediction.outputs[:, 1], prediction.outputs[:, 2])


def test_files_and_pickles_keep_the_likelihood(fitted, tmp_path):
    fitted.save(tmp_path / "schools")
    x = torch.arange(8), ERROR
    for again in (pw.load(tmp_path / "schools", schools()), pickle.loads(pickle.dumps(fitted))):
        assert torch.equal(again.predict(x).log_prob(EFFECT), fitted.predict(x).log_prob(EFFECT))
    assert copy.deepcopy(schools())(*x).shape == (8, 2)


def test_the_summary_has_signed_means_quantiles_and_diagnostics():
    model = pw.Model(
        lambda x, slope, others: Normal(slope * x + 0 * others.sum(), 0.1),
        slope=d.Laplace(0.0, 5.0),
        others=Normal(0, 1).expand([30]),
    )
    summary = fit(model, (torch.ones(1), torch.tensor([-2.0]))).summary()
    frame = summary.to_frame()
    assert [*frame.columns] == ["mean", "sd", "5%", "50%", "95%", "ess", "rhat"]
    assert [*frame.loc["slope"][:5]] == pytest.approx([-2, 0.1, -2.164, -2, -1.836], abs=0.02)
    assert len(frame) == 31 and (frame["rhat"] < 1.02).all() and (frame["ess"] > 1_000).all()
    assert " -1.99" in summary or " -2" in summary


def test_arviz_can_compare_and_check_it(fitted):
    arviz = pytest.importorskip("arviz")
    data = fitted.to_arviz()
    effect = torch.as_tensor(data.posterior["effect"].to_numpy())
    expected = Normal(effect, ERROR).log_prob(EFFECT).numpy()
    assert data.log_likelihood["y"].to_numpy() == pytest.approx(expected, abs=1e-4)
    assert data.posterior_predictive["y"].shape == expected.shape
    assert (arviz.loo(data, pointwise=True).pareto_k < 0.9).all()
    own = fitted.diagnostics
    assert arviz.ess(data)["tau"].item() == pytest.approx(own.ess["tau"].item(), rel=0.1)
    assert arviz.rhat(data)["tau"].item() == pytest.approx(own.rhat["tau"].item(), abs=0.003)


def test_supports():
    """Each has a conjugate posterior, or keeps its prior."""
    labels = torch.tensor([0, 0, 0, 1, 2, 0])
    model = pw.Model(
        lambda x, shares, low, high, corr: d.Categorical(probs=shares + 0 * (high + corr.sum())),
        shares=d.Dirichlet(torch.ones(3)),
        low=d.Beta(2.0, 3.0),
        high=lambda low: d.Uniform(low, 2.0),
        corr=d.LKJCholesky(3, 2.0),
    )
    posterior = fit(model, (torch.arange(6), labels))
    draws = posterior.sample(500, seed=0)
    pairs = [
        (draws["shares"][:, 0], stats.beta(5, 4)),
        (draws["low"], stats.beta(2, 3)),
        ((draws["high"] - draws["low"]) / (2 - draws["low"]), stats.uniform()),
        ((draws["corr"] @ draws["corr"].mT)[:, 2, 1], stats.beta(2.5, 2.5, -1, 2)),
    ]
    assert all(stats.kstest(values, exact.cdf).pvalue > 1e-3 for values, exact in pairs)
    assert posterior.predict(torch.arange(1), 2_000).probs[0] == pytest.approx(
        [5 / 9, 2 / 9, 2 / 9], abs=0.03
    )


def test_a_latent_gaussian_process_matches_its_marginal_form():
    torch.manual_seed(0)
    x = torch.linspace(0, 5, 9)
    y = x.sin() + 0.2 * torch.randn(9)

    def kernel(length):
        return torch.exp(-((x[:, None] - x) ** 2) / (2 * length**2)) + 1e-8 * torch.eye(9)

    latent = pw.Model(
        lambda row, f: Normal(f[row], 0.2),
        length=d.Gamma(8.0, 4.0),
        f=lambda length: d.MultivariateNormal(torch.zeros(9), kernel(length)),
    )
    posterior = fit(latent, (torch.arange(9), y))
    grid = torch.linspace(0.05, 7, 400).double()
    covariance = kernel(grid[:, None, None]) + 0.04 * torch.eye(9)
    values = d.MultivariateNormal(torch.zeros(9).double(), covariance).log_prob(y.double())
    masses = (values + d.Gamma(8.0, 4.0).log_prob(grid)).softmax(0)
    sd = (masses @ grid**2 - (masses @ grid) ** 2).sqrt()
    assert abs(posterior.mean["length"] - masses @ grid) < 0.1 * sd
    assert posterior.std["length"].item() == pytest.approx(float(sd), rel=0.1)


def test_a_time_series_is_never_shuffled_or_cut():
    torch.manual_seed(0)
    y = torch.randn(300).cumsum(0)
    before = torch.cat([torch.zeros(1), y[:-1]])
    model = pw.Model(lambda t, drift: Normal(before + drift, 1.0), drift=pw.priors.Flat())
    posterior = fit(model, (torch.arange(300), y))
    assert posterior.mean["drift"].item() == pytest.approx(y[-1].item() / 300, abs=1e-5)
    assert posterior.elbo is None


@pytest.mark.parametrize("family", ["gaussian", "full", pw.Particles(500)], ids=str)
def test_named_families_take_the_models_priors(family):
    model = pw.Model(lambda x, m: Normal(m, 1.0), m=Normal(3, 0.5))
    posterior = fit(model, (torch.zeros(4), torch.ones(4)), family=family, epochs=400)
    assert posterior.mean["m"].item() == pytest.approx(2, abs=0.03)
    assert posterior.std["m"].item() == pytest.approx(8**-0.5, rel=0.1)


def test_a_returned_likelihood_can_be_made_robust():
    y = torch.cat([torch.linspace(-1, 1, 30), torch.full((6,), 50.0)])
    model = pw.Model(lambda x, m, s: Normal(m, s), m=Normal(0, 10), s=HalfNormal(5))
    posterior = fit(model, (y, y), loss=pw.losses.BetaRobust(pw.losses.Returned(), 1.3))
    assert abs(posterior.mean["m"]) < 0.1 and posterior.mean["s"] < 1


@pytest.mark.parametrize(
    "make",
    [
        lambda a: d.MixtureSameFamily(
            d.Categorical(torch.tensor([0.3, 0.7])), Normal(torch.stack([a, -a], -1), 1.0)
        ),
        lambda a: d.MultivariateNormal(torch.stack([a, a], -1), torch.eye(2) + 1),
        lambda a: d.Binomial(7, logits=a),
        lambda a: d.Beta(a.exp(), 2.0),
        lambda a: d.Weibull(a.exp(), 2.0),
        lambda a: d.TransformedDistribution(Normal(a, 1.0), [d.ExpTransform()]),
    ],
)
def test_any_returned_distribution_predicts_as_itself(make):
    torch.manual_seed(0)
    x = torch.randn(6)
    y = make(x).expand([6]).sample()
    model = pw.Model(lambda x, a: make(a * x), a=Normal(1.0, 1e-5))
    assert fit(model, (x, y)).predict(x).log_prob(y) == pytest.approx(make(x).log_prob(y), abs=1e-3)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"a": lambda b: Normal(b, 1), "b": lambda a: Normal(a, 1)}, "circle"),
        ({"a": lambda typo: Normal(typo, 1)}, "no parameter"),
        ({"a": d.Poisson(3.0)}, "discrete"),
        ({"a": Normal}, "is a class"),
        ({"a": lambda: 3.0}, "not a distribution"),
        ({"b": Normal(-1, 1), "a": lambda b: Normal(0, b)}, "scales are positive"),
        ({"a": pw.priors.Flat(constraints.positive_definite, [2, 2])}, "LKJCholesky"),
    ],
)
def test_priors_that_make_no_sense_are_refused(parameters, message):
    with pytest.raises(ModelError, match=message):
        pw.Model(lambda x, a: a, **parameters)


def test_choices_that_do_not_suit_the_model_are_refused():
    data = torch.arange(8), ERROR, EFFECT
    with pytest.raises(ObjectiveError, match="no other loss"):
        fit(schools(), data, loss=pw.losses.Gaussian())
    with pytest.raises(ObjectiveError, match="gradient steps"):
        fit(schools(), data, family="gaussian")
    with pytest.raises(DataError, match="impossible under Poisson"):
        fit(pw.Model(lambda x, r: d.Poisson(r), r=HalfNormal(1)), (ERROR, EFFECT))
