import math
import random

import numpy as np
import pytest
import torch
from torch import distributions as td

import priorwise as pw
from priorwise.errors import ObjectiveError


def kl(mu, sigma):
    return (mu**2 + sigma**2) / 2 - sigma.log() - 0.5


def mean_abs(mu, sigma):
    z = mu / (sigma * math.sqrt(2))
    return sigma * math.sqrt(2 / math.pi) * torch.exp(-(z**2)) + mu * torch.erf(z)


def sealed(function):
    """The same values, through NumPy, so that no formula can be read off."""
    return lambda mu, sigma: function(*(torch.from_numpy(x.numpy()) for x in (mu, sigma)))


KLS = {
    "elementwise": kl,
    "summed": lambda m, s: kl(m, s).sum(),
    "batched": lambda m, s: -0.5 * (1 + 2 * s.log() - m.pow(2) - s**2).sum(1).mean(),
    "float32": lambda m, s: kl(m.float(), s.float()).double(),
    "in place": lambda m, s: m.pow_(2).add_(s * s).div_(2).sub_(s.log_()),
    "torch's": lambda m, s: td.kl_divergence(td.Normal(m, s), td.Normal(0.0, 1.0)).sum(),
}
# A function, its verdict and reason, and the family and scale.
VERDICTS = {
    "beta-VAE": (lambda m, s: 4 * kl(m, s), "tempered", None),
    "cold": (lambda m, s: 1e-6 * kl(m, s).float(), "tempered", None),
    "narrow": (lambda m, s: kl(1e4 * m.float(), 1e4 * s.float()), "bayesian", None),
    "far off": (lambda m, s: kl((m.float() - 42) / 0.04, s.float() / 0.04), "bayesian", None),
    "Laplace": (lambda m, s: mean_abs(m - 0.37, s) - s.log(), "bayesian", None),
    "Gumbel": (lambda m, s: torch.exp(m + s**2 / 2) - m - s.log(), "bayesian", None),
    "waves": (
        lambda m, s: -s.log() - torch.exp(-2 * s**2) * torch.cos(2 * m),
        "improper",
        "not-integrable",
    ),
    "entropy": (lambda m, s: -2 * s.log(), "tempered", "not-integrable"),
    "decay": (lambda m, s: m**2 / 2, "not-bayesian", "depends-on-scale"),
    "no entropy": (lambda m, s: m**2 + s**2, "not-bayesian", "depends-on-scale"),
    "guard": (
        lambda m, s: (m**2 + s**2) / 2 - (s + 1e-8).log(),
        "not-bayesian",
        "depends-on-scale",
    ),
    "small term": (lambda m, s: kl(m, s) + 1e-4 * m**2, "not-bayesian", "depends-on-scale"),
    "L1": (lambda m, s: (m - 1.234).abs(), "not-bayesian", "too-rough"),
    "free bits": (lambda m, s: kl(m, s).clamp(min=0.02), "not-bayesian", "too-rough"),
    "explosive": (lambda m, s: torch.exp(m**4) - s.log(), "not-bayesian", "grows-too-fast"),
    "laplace": (lambda m, s: m**2 / 2 + s**2 - s.log(), "bayesian", None, "laplace"),
    "wrong family": (kl, "not-bayesian", "depends-on-scale", "laplace"),
    "uniform": (
        lambda m, s: ((m + s) ** 5 - (m - s) ** 5) / (10 * s) - s.log(),
        "bayesian",
        None,
        "uniform",
    ),
    "lognormal": (
        lambda m, s: 2 * m * (s**2 / 2).exp() - 3 * m.log() - s.log(),
        "bayesian",
        None,
        "lognormal",
    ),
    "gamma": (
        lambda m, s: td.kl_divergence(td.Gamma(s**-2, s**-2 / m), td.Gamma(3.0, 2.0)),
        "bayesian",
        None,
        "gamma",
    ),
    "point": (lambda m, s: torch.log1p(m**2), "bayesian", None, "dirac"),
    "heavy point": (lambda m, s: torch.log1p(m**2) / 2, "improper", "not-integrable", "dirac"),
    "fixed quartic": (lambda m, s: m**4, "bayesian", None, "gaussian", 1.0),
    "fixed multiple": (
        lambda m, s: 2 * (mean_abs(m, s) - s.log()),
        "bayesian",
        None,
        "gaussian",
        0.5,
    ),
    "fixed kink": (
        lambda m, s: m**2 + (m - 0.77).abs(),
        "not-bayesian",
        "too-rough",
        "gaussian",
        0.5,
    ),
}


@pytest.mark.parametrize("wrap", [lambda f: f, sealed], ids=["traced", "sealed"])
@pytest.mark.parametrize("name", KLS)
def test_the_standard_kl_however_it_is_written(name, wrap):
    e = pw.explain(wrap(KLS[name]))
    assert (e.verdict, e.exact, e.temperature) == ("bayesian", False, 1)
    assert 0 < e.residual < 1e-4
    assert (float(e.prior.loc), float(e.prior.scale)) == (0, 1)


@pytest.mark.parametrize("wrap", [lambda f: f, sealed], ids=["traced", "sealed"])
@pytest.mark.parametrize("name", VERDICTS)
def test_verdicts(name, wrap):
    function, verdict, reason, *setting = VERDICTS[name]
    e = pw.explain(wrap(function), *setting)
    assert (e.verdict, e.reason, e.exact) == (verdict, reason, False)
    assert e.residual is not None
    assert verdict in str(e)


def test_random_kls_are_accepted_and_their_perturbations_never_are():
    draw = random.Random(0)
    for _ in range(3):
        a, b, c, w, t = (draw.uniform(0.2, 3) for _ in range(5))
        dtype = draw.choice([torch.float32, torch.float64])

        def true(m, s, a=a, b=b, c=c, w=w, t=t, dtype=dtype):
            m, s = m.to(dtype), s.to(dtype)
            wave = torch.exp(-((w * s) ** 2) / 2) * torch.cos(w * m)
            return t * (a * (m**2 + s**2) + b * mean_abs(m - c, s) + wave - s.log())

        e = pw.explain(sealed(true))
        assert e.verdict == "tempered"
        assert float(e.temperature) == pytest.approx(t, rel=1e-4)
        theta = torch.linspace(-2, 2, 9, dtype=torch.float64)
        gap = e.prior.log_prob(theta) + a * theta**2 + b * (theta - c).abs() + (w * theta).cos()
        assert gap.std() < 2e-3
        for extra in (lambda m, s: s.sqrt(), lambda m, s, c=c: (m + c).abs(), lambda m, s: m * s):
            e = pw.explain(sealed(lambda m, s, f=true, g=extra: f(m, s) + 0.01 * g(m, s)))
            assert e.verdict in ("not-bayesian", "undecided")


def test_a_tiny_floor_under_a_narrow_prior_is_found():
    floored = sealed(lambda m, s: kl((m - 0.7) / 0.01, s / 0.01).clamp(min=1e-3))
    assert pw.explain(floored).verdict == "not-bayesian"


def test_tracing_finds_what_values_cannot():
    assert pw.explain(lambda m, s: kl(m, s) + 1e-12 * s).verdict == "not-bayesian"
    assert pw.explain(lambda m: torch.log1p(m**2), sigma=0.01).reason == "too-rough"
    assert pw.explain(sealed(lambda m, s: torch.log1p(m**2)), sigma=0.01).verdict == "undecided"


def test_a_branch_in_python_is_not_mistaken_for_a_formula():
    def capped(mu, sigma):
        return sum(value if value > 0.5 else 0.5 + 0 * value for value in kl(mu, sigma))

    e = pw.explain(capped)
    assert (e.verdict, str(e.penalty)) == ("not-bayesian", "r(mu, sigma)")


def test_a_repair_without_a_formula_has_the_right_value_and_gradient():
    repair = pw.explain(lambda mu, sigma: np.abs(mu.numpy() - 0.3)).repair
    mu = torch.tensor([0.0, 0.31, 2.0], dtype=torch.float64, requires_grad=True)
    found, expected = (p(mu, 0.1) for p in (repair, pw.KL("-abs(theta - 0.3)")))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    grads = (torch.autograd.grad(value.sum(), mu)[0] for value in (found, expected))
    torch.testing.assert_close(*grads, atol=1e-6, rtol=0)


def test_penalty_objects_modules_and_options():
    class Custom(pw.Penalty):
        def value(self, q):
            return kl(q.mu, q.sigma).sum()

    class Module(torch.nn.Module):
        def forward(self, mu, strength=2.0):
            return strength * mu**2

    assert pw.explain(Custom()).verdict == pw.explain(pw.Penalty(kl)).verdict == "bayesian"
    assert pw.explain(pw.Penalty(kl) + pw.KL("-theta**2")).temperature == 2
    assert repr(pw.explain(Module()).repair) == "KL(Normal(0, 0.5))"
    assert repr(pw.explain(torch.abs).repair) == "KL(Laplace(0, 1))"


def test_a_fixed_scale_multiple_without_a_formula_has_the_rescaled_prior():
    prior = pw.explain(sealed(lambda m, s: 2 * (mean_abs(m, s) - s.log())), sigma=0.5).prior
    assert float(prior.variance) == pytest.approx(0.5)


def test_a_mean_is_pointed_out():
    assert "averages" in str(pw.explain(lambda m, s: kl(m, s).mean()))
    assert "averages" not in str(pw.explain(lambda m, s: kl(m, s).sum()))


@pytest.mark.parametrize(
    ("function", "doubt"),
    [
        (lambda m, s: (m + s * torch.randn_like(m)) ** 2, "random"),
        (lambda m, s: m.norm(), "not a sum"),
        (lambda m, s: m - m.mean(), "not a sum"),
        (
            sealed(lambda m, s: kl(m, s) + torch.exp(-((m - 0.4) ** 2) / (2 * s**2)) / s),
            "no log-prior",
        ),
        (sealed(lambda m, s: m * math.nan), "finite"),
    ],
)
def test_what_cannot_be_settled_is_undecided(function, doubt):
    state = torch.random.get_rng_state()
    e = pw.explain(function)
    assert e.verdict == "undecided"
    assert doubt in e.checks[1].detail
    assert torch.equal(state, torch.random.get_rng_state())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda mu, logvar: mu**2 + logvar.exp() - logvar, r"2 \* sigma.log\(\)"),
        (lambda mu, sigma, beta: beta * mu, "cannot be called"),
        (lambda mu, sigma: torch.stack([mu, sigma]), "12 values for 6 weights"),
        (lambda mu, sigma: None, "cannot be called"),
    ],
)
def test_a_function_of_the_wrong_kind_is_refused(function, message):
    with pytest.raises(ObjectiveError, match=message):
        pw.explain(function)


@pytest.mark.parametrize(
    "count",
    [lambda mu: (mu != 0).double().sum(), torch.count_nonzero, lambda mu: mu.norm(0)],
    ids=["mask", "count", "norm"],
)
def test_a_count_of_nonzero_weights_is_no_constant(count):
    found = pw.explain(lambda mu, sigma: (mu**2 + sigma**2 - sigma.log()).sum() + count(mu))
    assert (found.verdict, found.reason) == ("not-bayesian", "too-rough")


@pytest.mark.parametrize(
    "huber",
    [
        lambda mu: torch.nn.functional.huber_loss(mu, torch.zeros_like(mu), reduction="sum"),
        lambda mu: torch.nn.functional.smooth_l1_loss(mu, 0 * mu, reduction="none"),
        lambda mu: (mu.abs() < 1) * mu**2 / 2 + (mu.abs() >= 1).float() * (mu.abs() - 0.5),
    ],
    ids=["huber", "smooth-l1", "masks"],
)
def test_huber_is_traced_however_it_is_written(huber):
    assert pw.explain(huber, sigma=0.5).reason == "too-rough"
    written = pw.explain("where(abs(mu) < 1, mu**2/2, abs(mu) - 1/2)", "laplace", 0.5)
    theta = torch.linspace(-3, 3, 10, dtype=torch.float64)
    found = pw.explain(huber, "laplace", 0.5)
    assert torch.allclose(found.prior.log_prob(theta), written.prior.log_prob(theta))


def test_values_do_not_overrule_a_traced_term_that_lies_beyond_them():
    def rounded(mu, sigma):  # its long constants leave the verdict to the values
        return (mu**2 + sigma**2) / torch.pi - sigma.log()

    def far(mu, sigma):
        return rounded(mu, sigma) + torch.pi * (sigma - 5000).relu()

    assert pw.explain(rounded).verdict == "bayesian"
    assert pw.explain(far).verdict in ("not-bayesian", "undecided")
    kinked = pw.explain(lambda mu: mu**2 + torch.pi * (mu - 1e5).relu(), sigma=0.5)
    assert kinked.verdict in ("not-bayesian", "undecided")
