"""The jobs behind the fixtures, shared by the script that writes them and the tests that read them.

Only the public API appears here. A pickled object holds nothing but torch's classes and
priorwise's, so that no pickle names this module. Add jobs freely, but never change one: a release
has already written its files.
"""

import contextlib
import copy
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import distributions, nn
from torch.distributions import Normal, StudentT

import priorwise as pw
from priorwise.tabular import Classifier, Regressor

# Exact in binary, since a checkpoint holds a checksum of its data.
X = (torch.arange(360).view(120, 3) ** 2 % 17 - 8) / 8
LABELS = (X[:, 0] > X[:, 1]).long()
QUANTITIES = X[:, :1] - X[:, 1:2] * X[:, 2:] + (torch.arange(120).view(120, 1) % 7 - 3) / 8
COUNTS = (4 * QUANTITIES).abs().floor()
YES_NO = LABELS[:, None].float()


def exact(model):
    """Sets weights that are the same on every machine, and owe nothing to torch's generator."""
    with torch.no_grad():
        for index, weight in enumerate(model.parameters()):
            steps = torch.arange(weight.numel()).view_as(weight) * 7 + 3 * index
            weight.copy_((steps % 11 - 4.5) / 16)
    return model


def line():
    return exact(nn.Linear(3, 1))


def network(outputs=1):
    """Smooth, so that another CPU's rounding does not grow in training."""
    return exact(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, outputs)))


def classifier():
    return network(2)


def normalised():
    layers = nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)
    return exact(nn.Sequential(*layers))


def frozen():
    model = classifier()
    model[0].requires_grad_(False)
    return model


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    model[2].weight = model[0].weight
    return exact(model)


def statistical():
    return pw.Model(F.linear, weight=torch.zeros(1, 3), bias=pw.Positive(torch.ones(1)))


def positive_line():
    model = line()
    with torch.no_grad():
        for weight in model.parameters():
            weight.abs_().add_(0.25)
    return model


def fit(model, y, **options):
    return pw.fit(model, (X, y), **{"epochs": 40, "seed": 0, "progress": False} | options)


def flat(by_name):
    return torch.cat([tensor.flatten() for tensor in by_name.values()])


def numbers(values):
    """As one tensor, with NaN for None."""
    return torch.tensor(np.array(values, dtype=float))


# Posteriors: the model, the targets, and the options of `fit`.

LOSSES = pw.losses
POSTERIORS = {
    "default": (classifier, LABELS, {}),
    "regression": (network, QUANTITIES, {"validation": (X[:30], QUANTITIES[:30])}),
    "student": (
        network,
        QUANTITIES,
        {"penalty": pw.KL(StudentT(3.0)), "family": "laplace", "loss": LOSSES.StudentT()},
    ),
    "full": (line, QUANTITIES, {"penalty": pw.KL("-theta**2/2"), "family": "full"}),
    "low-rank": (network, QUANTITIES, {"family": pw.families.LowRank(2), "loss": LOSSES.Laplace()}),
    "particles": (line, QUANTITIES, {"family": pw.Particles(3), "epochs": 200}),
    "members": (normalised, LABELS, {"members": 2}),
    "statistical": (statistical, QUANTITIES, {"loss": LOSSES.Gaussian(noise=0.5)}),
    "last": (classifier, LABELS, {"random": "last"}),
    "frozen": (frozen, LABELS, {"loss": LOSSES.Categorical(class_weight=[1.0, 2.0])}),
    "pretrained": (classifier, LABELS, {"pretrained": True}),
    "dirac": (line, COUNTS, {"family": "dirac", "loss": LOSSES.Poisson()}),
    "bernoulli": (line, YES_NO, {"family": "logistic", "loss": LOSSES.Bernoulli(2.0)}),
    "beta": (
        line,
        QUANTITIES,
        {"family": pw.families.StudentT(4.0), "loss": LOSSES.BetaRobust(LOSSES.Gaussian(), 1.25)},
    ),
    "gamma": (
        line,
        QUANTITIES,
        {
            "family": {"weight": "uniform", "bias": pw.families.Gaussian(max_sigma=0.05)},
            "loss": LOSSES.GammaRobust(LOSSES.Gaussian(0.5), 1.25),
        },
    ),
    "function": (line, QUANTITIES, {"loss": partial(F.l1_loss, reduction="none")}),
    "distribution": (
        line,
        QUANTITIES,
        {"loss": LOSSES.FromDistribution(partial(Normal, scale=0.5))},
    ),
}
OWN_LOSS = {"function", "distribution"}  # which a file cannot hold


def posterior_answers(posterior, y):
    prediction = posterior.predict(X[:8], 16)
    answers = {
        "mean": flat(posterior.mean),
        "std": flat(posterior.std),
        "record": numbers([posterior.factor, posterior.members, posterior.elbo]),
        "history": numbers(posterior.history),
        "draws": flat(posterior.sample(2, seed=0)),
        "outputs": prediction.outputs,
        "outputs at the means": posterior.predict(X[:8], mean_weights=True).outputs,
        "metrics": numbers([*posterior.evaluate((X, y), 16).values()]),
    }
    with contextlib.suppress(pw.errors.ObjectiveError):  # which most posteriors do not have
        answers["particles"] = flat(posterior.particles)
        answers["r-hat"] = flat(posterior.diagnostics.rhat)
    return answers


# Checkpoints, in the same form. Each is taken half way.

HELD_OUT = (X[:30], LABELS[:30])
CHECKPOINTS = {
    "automatic-factor": (classifier, LABELS, {"epochs": 400}),
    "validation": (classifier, LABELS, {"validation": HELD_OUT, "batch_size": 32}),
    "anchors": (line, QUANTITIES, {"batch_size": 16}),
    "student": (network, QUANTITIES, {"penalty": pw.KL(StudentT(3.0)), "family": "laplace"}),
    "full": (line, QUANTITIES, {"penalty": pw.KL("-theta**2/2"), "family": "full"}),
    "low-rank": (network, QUANTITIES, {"family": pw.families.LowRank(2), "factor": 0.5}),
    "particles": (line, QUANTITIES, {"family": pw.Particles(3), "epochs": 200}),
    "members": (normalised, LABELS, {"members": 2, "factor": 0.1, "batch_size": 32}),
    "pretrained": (classifier, LABELS, {"pretrained": True, "batch_size": 32}),
}


def checkpointed(name, **options):
    model, y, choices = CHECKPOINTS[name]
    return fit(model(), y, **{"epochs": 60} | choices | options)


def sweep(**options):
    options = {"validation": HELD_OUT, "epochs": 60, "seed": 0, "progress": False} | options
    return pw.sweep(classifier(), (X, LABELS), [0.1, 1.0], **options)


def sweep_answers(result):
    return {
        "means": torch.stack([flat(posterior.mean) for posterior in result.posteriors]),
        "stds": torch.stack([flat(posterior.std) for posterior in result.posteriors]),
        "scores": numbers(result.table["validation"]),
    }


# Variational modules: the model, and a function that makes the options.


def earlier(family):
    return fit(line(), QUANTITIES, family=family, epochs=0).as_prior()


def on_line(penalty, family="gaussian"):
    return line, lambda: {"penalty": penalty(), "family": family}


def mixture():
    shares = distributions.Categorical(torch.tensor([0.25, 0.75]))
    return distributions.MixtureSameFamily(shares, Normal(torch.zeros(2), torch.tensor([0.5, 2])))


def joint():
    return distributions.MultivariateNormal(torch.zeros(3), torch.eye(3) + 0.5)


UNIT = Normal(0.0, 1.0)
PRIORS, FAMILIES = pw.priors, pw.families
VARIATIONALS = {
    "default": (classifier, lambda: {"rows": 120}),
    "batch-norm": (normalised, lambda: {"factor": 0.5, "init_sigma": 0.05}),
    "last": (classifier, lambda: {"random": "last", "rows": 120}),
    "frozen": (frozen, dict),
    "tied": (tied, dict),
    "statistical": (statistical, dict),
    "pretrained": (classifier, lambda: {"pretrained": True, "rows": 120}),
    "pretrained-prior": (network, lambda: {"penalty": pw.KL(PRIORS.Pretrained(network(), 0.5))}),
    "patterns": (
        network,
        lambda: {
            "penalty": {"0.*": pw.KL(pw.FanIn(2.0)), "2.weight": "mu**2 + sigma**2 - log(sigma)"},
            "family": {"0.weight": "laplace", "0.bias": "dirac", "2.*": "gaussian"},
        },
    ),
    "formula": on_line(lambda: pw.Penalty("a*(mu**2 + sigma**2) - log(sigma)", {"a": 2.0})),
    "function": on_line(lambda: pw.Penalty(torch.square), FAMILIES.Gaussian(sigma=0.125)),
    "sum": on_line(lambda: 0.5 * pw.KL(UNIT) + 2 * pw.Penalty("abs(mu)")),
    "sum-full": on_line(lambda: pw.KL(StudentT(3.0)) + 2 * pw.Penalty("abs(mu)"), "full"),
    "repair": on_line(lambda: pw.explain("mu**2").repair),
    "student": on_line(lambda: pw.KL(StudentT(3.0, 0.0, 0.5))),
    "mixture": on_line(lambda: pw.KL(mixture())),
    "log-prob": on_line(lambda: pw.KL(PRIORS.LogDensity(distributions.Laplace(0.0, 1.0).log_prob))),
    "formula-prior": on_line(lambda: pw.KL("-abs(theta)/b", {"b": 0.5}), "laplace"),
    "softplus-prior": on_line(lambda: pw.KL("-theta - 2*log(1 + exp(-theta))"), "logistic"),
    "log-density": on_line(lambda: pw.KL(PRIORS.LogDensity("theta**2 - theta**4")), "uniform"),
    "generalised": on_line(lambda: pw.KL(PRIORS.GeneralisedNormal(1.5))),
    "scale-mixture": on_line(lambda: pw.KL(PRIORS.ScaleMixture([0.25, 1.0]))),
    "spike-and-slab": on_line(lambda: pw.KL(PRIORS.SpikeAndSlab(0.5, 0.125))),
    "horseshoe": on_line(lambda: pw.KL(PRIORS.Horseshoe(0.5))),
    "periodic": on_line(lambda: pw.KL(PRIORS.Periodic(0.25))),
    "fitted": on_line(lambda: pw.KL(earlier("gaussian"))),
    "fitted-full": on_line(lambda: pw.KL(earlier("full")), "full"),
    "fitted-low-rank": on_line(lambda: pw.KL(earlier(FAMILIES.LowRank(2))), FAMILIES.LowRank(2)),
    "joint": on_line(lambda: {"weight": pw.KL(joint())}, "full"),
    "grouped": on_line(lambda: {"weight": pw.Grouped("5*norm(mu)", "columns")}),
    "grouped-kl": on_line(lambda: pw.Grouped(pw.KL("-5*norm(theta)"), "rows")),
    "full": (network, lambda: {"family": "full"}),
    "low-rank": (network, lambda: {"family": FAMILIES.LowRank(2)}),
    "pretrained-full": (line, lambda: {"pretrained": True, "family": "full"}),
    "horseshoe-full": on_line(lambda: pw.KL(PRIORS.Horseshoe(0.5)), "full"),
    "renyi-full": on_line(lambda: pw.Renyi(UNIT, 0.5), "full"),
    "gumbel": on_line(lambda: pw.KL(UNIT), "gumbel"),
    "student-family": on_line(lambda: pw.KL(UNIT), FAMILIES.StudentT(4.0)),
    "own-density": on_line(lambda: pw.KL(UNIT), FAMILIES.FromDensity("exp(-z**4)")),
    "gamma-family": (
        positive_line,
        lambda: {"penalty": pw.KL(distributions.Gamma(2.0, 3.0)), "family": "gamma"},
    ),
    "renyi": on_line(lambda: pw.Renyi(UNIT, 0.5)),
    "renyi-student": on_line(lambda: pw.Renyi(StudentT(3.0), 0.5)),
    "alpha": on_line(lambda: pw.Alpha(UNIT, 0.5)),
    "beta": on_line(lambda: pw.Beta(UNIT, 1.5)),
    "gamma": on_line(lambda: pw.Gamma(UNIT, 1.5)),
    "fisher": on_line(lambda: pw.Fisher(UNIT)),
    "jeffreys": on_line(lambda: pw.Jeffreys(UNIT)),
    "reverse-kl": on_line(lambda: pw.ReverseKL(pw.FanIn())),
    "wasserstein": on_line(lambda: pw.Wasserstein(distributions.Laplace(0.0, 1.0))),
    "mmd": on_line(lambda: pw.MMD(UNIT, 0.5)),
}
# These are also saved whole by torch.save: untrained, and with their optimiser.
SAVED_WHOLE = ("default", "batch-norm", "pretrained", "patterns", "student", "full", "renyi")


def variational(name, options=None):
    model, make_options = VARIATIONALS[name]
    options = make_options() if options is None else options
    torch.manual_seed(0)
    return pw.Variational(model(), **options)


def optimiser_for(name, bnn):
    grouped = name in ("pretrained", "patterns", "low-rank")
    return torch.optim.Adam(bnn.parameter_groups(100) if grouped else bnn.parameters(), lr=0.02)


def objective(bnn):
    output = bnn(X)
    loss = (
        F.cross_entropy(output, LABELS) if output.shape[1] > 1 else F.mse_loss(output, QUANTITIES)
    )
    return loss + bnn.penalty() / len(X)


def train(bnn, optimiser):
    torch.manual_seed(0)
    for _ in range(3):
        optimiser.zero_grad()
        objective(bnn).backward()
        optimiser.step()


@torch.no_grad()
def variational_answers(bnn):
    posterior = bnn.posterior()
    bnn.eval()
    torch.manual_seed(0)
    answers = {
        "mean": flat(posterior.mean),
        "std": flat(posterior.std),
        "parameters": flat(dict(bnn.named_parameters())),
        "record": numbers([bnn.factor, bnn.rows, len(bnn.random)]),
        "penalty": bnn.penalty(),
        "output": bnn(X[:8]),
        "predicted": posterior.predict(X[:8], 4).mean,
    }
    with bnn.mean_weights():
        answers["output at the means"] = bnn(X[:8])
    bnn.train()
    return answers


# Penalties that hold classes which no module above does.


def low_rank_prior():
    return distributions.LowRankMultivariateNormal(torch.zeros(3), torch.ones(3, 1), torch.ones(3))


PENALTIES = {
    "low-rank-prior": lambda: pw.KL(low_rank_prior()),
    "audited-proper": lambda: pw.explain(torch.special.i0, time_limit=60).repair,
    "audited-improper": lambda: pw.explain(torch.special.i0e, time_limit=60).repair,
}


def penalty_answers(penalty):
    model, family = exact(nn.Linear(3, 1, bias=False)), FAMILIES.Gaussian(sigma=0.25)
    with torch.no_grad():
        return {"value": pw.Variational(model, penalty=penalty, family=family).penalty()}


# Table models: the estimator, its target, and whether it reads the raw table or only numbers.


def table(rows=240):
    generator = np.random.RandomState(0)
    frame = pd.DataFrame(
        {
            "id": [f"row {row}" for row in range(rows)],
            "size": generator.normal(size=rows).round(3),
            "age": generator.uniform(0, 9, rows).round(2),
            "colour": generator.choice(["red", "green", "blue"], rows),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(generator.choice(900, rows), "D"),
            "price": [f"${price:,}.50" for price in generator.randint(500, 5000, rows)],
            "new": generator.rand(rows) < 0.5,
            "constant": 1,
        }
    )
    signal = 2 * frame["size"].abs() + (frame["colour"] == "red") + frame["age"] / 9
    noise = generator.normal(size=rows)
    frame.loc[::9, "age"], frame.loc[::13, "colour"] = np.nan, None
    return frame, {
        "quantity": (signal - 2 + 0.1 * noise).rename("worth"),
        "skewed": np.maximum(np.exp(frame["size"] + 0.7 * noise) - 0.5, 0),
        "count": (signal + noise).clip(0).round(),
        "text": pd.cut(signal, [-9, 1.5, 3, 99], labels=["low", "middle", "high"]).astype(str),
        "truth": frame["size"] + noise > 0,
    }


TABLE, TARGETS = table()
# With a gap where there was none, an unseen category, and a number far outside the range.
NEW_ROWS = TABLE[:10].assign(
    size=[np.nan, 12.0, *TABLE["size"][2:10]], colour=[*TABLE["colour"][:9], "pink"]
)
SMALL = {"hidden": (8,), "members": 2, "epochs": 150, "random_state": 0}
BRIEF = SMALL | {"epochs": 10}
ESTIMATORS = {
    "regressor": (Regressor(**SMALL), "quantity"),
    "classifier": (Classifier(**SMALL), "text"),
    "bounded": (Regressor(**BRIEF | {"hidden": ()}), "skewed"),
    "poisson": (Regressor(loss=LOSSES.Poisson(), **BRIEF), "count"),
    "robust": (
        Regressor(
            loss=LOSSES.BetaRobust(LOSSES.StudentT(4.0), 1.25),
            penalty=pw.KL(StudentT(3.0)),
            family=FAMILIES.Laplace(),
            factor=0.5,
            **BRIEF,
        ),
        "quantity",
    ),
    "particles": (Classifier(family=pw.Particles(2), **BRIEF), "truth"),
    "formula": (
        Classifier(penalty="mu**2 + sigma**2 - log(sigma)", family="gaussian", **BRIEF),
        "truth",
    ),
    "heuristic": (Classifier(factor=pw.Heuristic(1.5), family="gaussian", **BRIEF), "truth"),
    "array": (Regressor(**BRIEF), "quantity"),
    "pipeline": (make_pipeline(StandardScaler(), Classifier(**BRIEF)), "text"),
}
TABLE_FILES = [name for name in ESTIMATORS if name != "pipeline"]
SAVED_BY_JOBLIB = ("regressor", "classifier", "pipeline")


def unfitted(name):
    return copy.deepcopy(ESTIMATORS[name][0])


def rows_for(name, frame):
    return frame[["size", "age"]].to_numpy() if name in ("array", "pipeline") else frame


def fit_table(name, estimator):
    return estimator.fit(rows_for(name, TABLE), TARGETS[ESTIMATORS[name][1]])


def table_answers(name, estimator):
    rows = rows_for(name, NEW_ROWS)
    if hasattr(estimator, "predict_proba"):
        return {"probabilities": numbers(estimator.predict_proba(rows))}
    return {
        "mean and std": numbers(estimator.predict(rows, return_std=True)),
        "interval": numbers(estimator.predict_interval(rows)),
        "scores": estimator.predict_distribution(rows).log_prob(np.ones(len(rows))),
    }
