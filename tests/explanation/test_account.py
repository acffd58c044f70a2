"""The answer in plain words: names, rows, guards, and remedies that are followed to a fit."""

import json
import pickle
import re

import pytest
import torch
from torch import distributions as td

import priorwise as pw
from priorwise import calculus
from priorwise.errors import FormulaError, ObjectiveError

KL = "(mu**2 + sigma**2)/2 - log(sigma)"


def follow(explanation):
    """Runs the line of code that an explanation offers, for a few steps."""
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 2), torch.randn(32, 4)
    if explanation.family.multiplicative:
        for parameter in model.parameters():
            parameter.data.abs_()
    names = {
        "pw": pw,
        "torch": torch,
        "model": model,
        "data": (x, x[:, :2]),
        "explanation": explanation,
        "fisher": {name: p.detach().relu() for name, p in model.named_parameters()},
    }
    call = explanation.code.removesuffix(")").rstrip(",\n") + ", epochs=3, progress=False)"
    assert eval(call, names).predict(x).mean.isfinite().all()


def test_the_account_opens_with_plain_words_and_keeps_the_theorem_for_later():
    e = pickle.loads(pickle.dumps(pw.explain("weight decay")))
    opening, code, reading, _ = (" ".join(part.split()) for part in str(e).split("\n\n"))
    assert opening == e.summary
    assert opening.startswith("For point weights, weight decay stands for the prior Normal(0, 1)")
    assert "for Gaussian posteriors it is not Bayesian" in opening
    assert code == 'pw.fit(model, data, penalty=pw.KL("-theta**2/2"), family="gaussian")'
    assert "lambda = 1 (assumed)" in reading
    assert "summed over the rows" in reading
    assert "(iii) one prior" in e.details()
    assert "(iii)" not in str(e)
    assert e.code in e._repr_markdown_()
    fields = json.loads(e.to_json())
    assert (fields["name"], fields["rows"], fields["code"]) == ("weight decay", None, e.code)


@pytest.mark.parametrize(
    ("text", "formula"),
    [
        ("Weight-Decay", "mu**2/2"),
        ("weight_decay=1e-4", "mu**2/20000"),
        ("weight decay of 5E-4", "mu**2/4000"),
        ("0.01*L1", "abs(mu)/100"),
        ("l2(.5)", "mu**2/2"),
        ("L2 regularization", "mu**2"),
        ("the LASSO penalty, 3", "3*abs(mu)"),
        ("elasticnets", "mu**2/4 + abs(mu)/2"),
        ("l2sp 2", "(mu - 1)**2"),
        ("L2,1 norm", "norm(mu)"),
        ("β-VAE 2", "mu**2 + sigma**2 - 2*log(sigma) - 1"),
    ],
)
def test_names_are_forgiving(text, formula):
    assert calculus.to_text(calculus.explain(text, sigma=1).analysis.penalty) == formula


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("wieght decay", {}, "Did you mean weight decay"),
        ("dropout 0.5", {}, "adds no penalty.*ask about variational dropout"),
        ("AdamW weight decay 0.01", {}, "AdamW adds no penalty"),
        ("early stopping", {}, "one of these names: weight decay, L2"),
        ("L1 0.1 0.2", {}, "one number"),
        ("L1 -0.1", {}, "above 0"),
        ("L1 0.1", {"constants": {"lambda": 1}}, "one number"),
        ("L1", {"constants": {"alpha": 1}}, "It has lambda"),
        ("w**2", {}, "has no mu"),
        ("mu**2", {"rows": 0}, "rows must be"),
        (pw.KL("-theta**2"), {"rows": 2.5}, "rows must be"),
    ],
)
def test_bad_names_and_rows_are_refused(text, options, message):
    with pytest.raises((FormulaError, ObjectiveError), match=message):
        pw.explain(text, **options)


@pytest.mark.parametrize(
    "penalty",
    [
        "weight decay 1e-4",
        "5e-5*mu**2",
        pw.Penalty("5e-5*mu**2"),
        lambda w: 5e-5 * w.square().sum(),
    ],
    ids=["name", "formula", "object", "function"],
)
def test_a_coefficient_beside_a_mean_loss_counts_once_for_each_row(penalty):
    e = pw.explain(penalty, "dirac", rows=40_000)
    assert float(e.prior.scale) == pytest.approx((1e-4 * 40_000) ** -0.5)
    assert "mean loss over 40,000 rows" in " ".join(str(e).split())
    follow(e)


def test_a_kl_divided_by_the_rows_is_bayesian_beside_a_mean_loss():
    for penalty in (f"({KL})/54321", pw.KL(td.Normal(0.0, 1.0)) / 54321):
        assert pw.explain(penalty).verdict == "tempered"
        assert pw.explain(penalty, rows=54321).verdict == "bayesian"
    grouped = pw.explain(pw.Grouped("norm(mu)/100", "columns"), rows=300)
    assert repr(grouped.repair) == "Grouped(KL('-3*norm(theta)'), 'columns')"
    assert '"columns"' in grouped.code


@pytest.mark.parametrize("name", [known.name for known in calculus.REGULARISERS])
def test_the_remedy_of_every_named_regulariser_trains(name):
    follow(pw.explain(name))


@pytest.mark.parametrize(
    ("penalty", "options", "words"),
    [
        ("lambda*log(1 + abs(mu))", {}, "add tails"),
        ("nu*log(1 + mu**2)/4", {"family": "dirac"}, "provided that"),
        ("log(abs(mu)) + mu**2", {"family": "dirac"}, "soften its pole"),
        ("-log(sigma)", {"family": "student-t(5)"}, "flat, improper"),
        ("mu", {"family": "lognormal"}, "add tails"),
        ("mu - 3*log(mu)", {"family": "gamma(4)"}, "is Bayesian"),
        ("mu**3", {}, "default prior"),
        ("L1", {"family": "laplace", "sigma": 0.1}, "sigma fixed at 0.1"),
        ("log(cosh(mu/3))", {"family": "logistic", "sigma": 0.5}, "is Bayesian"),
        ("mu**2", {"family": calculus.from_density("max(1 - abs(z), 0)")}, "instead"),
        ("abs(mu[0] - mu[1]) + abs(mu[1] - mu[3])", {}, "add tails"),
        (0.1 * pw.KL(pw.priors.Horseshoe()), {}, "tempers"),
        (lambda mu: torch.special.i0e(mu), {}, "add tails"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_remedy_trains(penalty, options, words):
    e = pw.explain(penalty, **options)
    assert words in e.summary
    follow(e)


@pytest.mark.parametrize("name", ["variational dropout", "fused lasso", "SCAD"])
def test_a_remedy_is_bayesian_where_the_repair_is_improper(name):
    e = pw.explain(name)
    assert pw.explain(e.remedy).verdict == "bayesian"
    assert "add tails" in e.summary


@pytest.mark.parametrize(
    ("penalty", "guard"),
    [
        ("(mu**2 + sigma**2 - log(sigma**2 + 1e-8))/2", "1e-08"),
        ("2*(mu**2 + sigma**2) - 4*log(max(sigma, 1e-6))", "1e-06"),
        ("(mu**2 + sigma**2)/2 + log(1/(sigma + eps))", "eps"),
        (lambda mu, sigma: (mu**2 + sigma**2 - (sigma**2 + 1e-8).log()) / 2, "1e-08"),
        ("mu**2/2 - log(sigma + 1e-8)", None),
        ("abs(mu) + sigma**2 - log(sigma + 1e-8)", None),
    ],
)
def test_a_guard_is_named_if_it_is_the_only_obstacle(penalty, guard):
    e = pw.explain(penalty)
    assert e.verdict == "not-bayesian"
    if guard is None:
        assert "guard" not in e.summary
    else:
        assert re.search(f"the only obstacle (to a prior )?is the guard {guard}", e.summary)
        assert repr(pw.explain(e.remedy).prior) == "Normal(loc: 0.0, scale: 1.0)"


@pytest.mark.parametrize("penalty", ["abs(mu)", "min(abs(mu), 1)", "-log(sigma)"])
def test_the_penalty_that_fit_offers_in_place_of_one_that_it_refuses_trains(penalty):
    model, x = torch.nn.Linear(4, 1), torch.randn(32, 4)
    options = {"family": "gaussian", "epochs": 3, "progress": False}
    with pytest.raises(ObjectiveError, match="no finite optimum") as refusal:
        pw.fit(model, (x, x[:, 0]), penalty=penalty, **options)
    offered = pw.KL(re.search(r"pw\.KL\('(.*?)'\)", str(refusal.value))[1])
    assert pw.fit(model, (x, x[:, 0]), penalty=offered, **options).predict(x).mean.isfinite().all()


def test_an_undecided_penalty_gets_its_cause_and_no_remedy():
    e = pw.explain(lambda mu: mu * torch.rand(()))
    assert "undecided: the function is random" in e.summary
    assert (e.code, e.remedy) == (None, None)


def test_long_formulas_and_long_fractions_are_kept_readable():
    torch.manual_seed(0)
    root = torch.randn(3, 3)
    normal = td.MultivariateNormal(torch.randn(3), root @ root.T + torch.eye(3))
    for e in (pw.explain(pw.KL(normal)), pw.explain("Huber"), pw.explain("SCAD")):
        lines = e.details().splitlines()
        assert max(map(len, lines)) <= 100
        assert not any(word.isdigit() and len(word) > 12 for word in re.split(r"\W", e.details()))
