"""A pickle holds public names and constructor arguments, so no refactoring can break it."""

import copy
import pickle
import pickletools
import pkgutil
from dataclasses import dataclass

import pytest
import torch
from sklearn.base import clone
from torch import distributions, nn
from torch.testing import assert_close

import priorwise as pw
from priorwise.errors import FileError
from priorwise.migrations.objective import PICKLED_CLASSES
from priorwise.objective import divergences, families, losses, penalties, priors
from priorwise.objective.block import Block, Site

SITE = Site("weight", (2,), spread=0.5)
MU, SIGMA = torch.tensor([0.3, -0.2]), torch.tensor([0.4, 0.3])
Q = Block(families.Gaussian(), (SITE,), MU, SIGMA)
NORMAL = distributions.Normal(0.0, 1.0)
PUBLIC = {
    f"priorwise.objective.{name}"
    for name in ("block", "divergences", "families", "losses", "penalties", "priors")
}


def quartic(theta):
    return -(theta**4)


def exponential(output):
    return distributions.Exponential(output.exp())


LOSSES = [
    losses.Bernoulli([2.0]),
    losses.BetaRobust(losses.Gaussian(0.5), 1.2),
    losses.Categorical(1, [1.0, 2.0], ignore_index=-1),
    losses.Tokens(label_smoothing=0.1, shift=True),
    losses.FromDistribution(exponential),
    losses.Predictive(losses.Categorical(ignore_index=-1)),
    losses.GammaRobust(losses.Laplace("input"), 1.1),
    losses.Gaussian(),
    losses.Laplace([1.0, 2.0]),
    losses.Poisson(),
    losses.StudentT(3, "input"),
    losses.Unstated(),
    losses.Censored(lower=0.0),
    losses.NegativeBinomial(2.0),
    losses.Ordinal(3),
    losses.Returned(),
    losses.ZeroInflated(),
    losses.as_loss(nn.L1Loss(reduction="none")),
]
FAMILIES = [
    families.Dirac(),
    families.FromDensity("max(1 - abs(z), 0)"),
    families.FullCovariance(10),
    families.Gamma(),
    families.Gaussian(sigma=0.1),
    families.Gumbel(),
    families.Laplace(min_sigma=0.1, max_sigma=1),
    families.Linearised("kronecker", 8),
    families.LogNormal(),
    families.Logistic(),
    families.LowRank(2),
    families.Particles(3),
    families.Sampled(),
    families.StudentT(7),
    families.Uniform(),
]
PRIORS = [
    NORMAL,
    distributions.VonMises(torch.zeros(2), 1.0),
    distributions.MultivariateNormal(MU, torch.eye(2) + 0.5),
    priors.as_prior("-abs(theta)/b - loggamma(1 + theta**2)", {"b": 0.5}),
    priors.FanIn(2),
    priors.FittedPrior([Q]),
    priors.FunctionPrior(quartic),
    priors.GeneralisedNormal(1.5, 1 / 3),
    priors.Horseshoe(1 / 3),
    priors.LogDensity(quartic, name="quartic"),
    priors.Periodic(0.5),
    priors.Pretrained({"weight": MU}, gain=2),
    priors.ScaleMixture([1, 0.1], [1, 3]),
    priors.SpikeAndSlab(0.3),
]
PENALTIES = [
    *map(pw.KL, PRIORS),
    pw.Penalty("a*mu**2 - log(sigma)", {"a": 3}),
    pw.Penalty(torch.abs),
    2 * pw.KL(NORMAL) + "abs(mu)",
    pw.Grouped("a*norm(mu)", 2, {"a": 3}),
    penalties.ByName({"weight": pw.KL(NORMAL)}),
    pw.Alpha(NORMAL, 0.5),
    pw.Beta(NORMAL, 1.5),
    pw.Fisher(NORMAL),
    pw.Gamma(NORMAL, 1.5),
    pw.Jeffreys(NORMAL),
    pw.MMD(NORMAL, bandwidth=2),
    pw.Renyi(NORMAL, 0.5),
    pw.ReverseKL(NORMAL),
    pw.Wasserstein(NORMAL),
]
EVERYTHING = [*LOSSES, *FAMILIES, *PENALTIES, SITE, Q]


def pickled_again(value):
    return pickle.loads(pickle.dumps(value))


def over(values):
    return pytest.mark.parametrize("value", values, ids=lambda value: repr(value)[:40])


def strings_in(value):
    """Each string in the pickle. At protocol 2, a global is one: its module, a space, its name."""
    operations = pickletools.genops(pickle.dumps(value, protocol=2))
    return {argument for _, argument, _ in operations if isinstance(argument, str)}


def test_the_catalogue_here_is_complete():
    covered = {type(value) for value in (*EVERYTHING, *PRIORS, *map(priors.as_prior, PRIORS))}
    covered.add(pw.FunctionKL)  # it has no value on a block, so it has a test of its own
    bases = (losses.Loss, families.Family, penalties.Penalty, priors.Prior, priors.LogDensity)
    missing = {
        kind.__name__
        for package in (divergences, families, losses, penalties, priors)
        for kind in vars(package).values()
        if isinstance(kind, type) and issubclass(kind, bases) and kind not in covered
        if not kind.__subclasses__()
    }
    assert not missing


@over(EVERYTHING)
def test_a_pickle_names_nothing_private(value):
    if isinstance(value, pw.Penalty):
        value.value(Q)  # fills its caches
    named = {text for text in strings_in(value) if text.startswith("priorwise")}
    assert {name.partition(":")[0] for name in named} <= {*PUBLIC, "priorwise._util.pickling blank"}
    state = value.__reduce_ex__(2)[2]
    assert state["version"] == 1
    assert not [name for name in state["arguments"] if name.startswith("_")]


@pytest.mark.parametrize("duplicate", [pickled_again, copy.copy, copy.deepcopy])
@over(EVERYTHING)
def test_a_duplicate_means_the_same(value, duplicate):
    other = duplicate(value)
    assert other is not value
    assert (type(other), repr(other)) == (type(value), repr(value))
    if isinstance(value, pw.Penalty):
        assert_close(other.value(Q), value.value(Q), rtol=0, atol=0)


def test_a_penalty_on_the_function_pickles_by_public_names():
    process = priors.GaussianProcess("periodic + linear", period=7, mean=2)
    penalty = pw.FunctionKL(process, context=(0, 1))
    named = {text for text in strings_in(penalty) if text.startswith("priorwise")}
    assert {name.partition(":")[0] for name in named} <= {*PUBLIC, "priorwise._util.pickling blank"}
    duplicate = pickle.loads(pickle.dumps(penalty))
    assert (repr(duplicate), duplicate.context) == (repr(penalty), (0, 1))


def test_an_estimator_is_cloned_with_its_objective():
    from priorwise.tabular import Regressor

    estimator = Regressor(loss=LOSSES[1], penalty=pw.Renyi(NORMAL, 0.5), family=FAMILIES[4])
    assert repr(clone(estimator)) == repr(estimator)


class Tempered(pw.Renyi):
    def __init__(self, temperature):
        super().__init__(NORMAL, 1 / temperature)


@dataclass(frozen=True)
class Labelled(families.Gaussian):
    label: str = ""


@pytest.mark.parametrize("duplicate", [pickled_again, copy.copy, copy.deepcopy])
def test_a_users_subclass_is_pickled_in_the_usual_way(duplicate):
    assert duplicate(Labelled("a", sigma=1)) == Labelled("a", sigma=1)
    penalty = Tempered(2)
    penalty.extra = 3
    other = duplicate(penalty)
    assert (type(other), other.extra) == (Tempered, 3)
    assert_close(other.value(Q), penalty.value(Q))


def test_a_users_subclass_pickled_by_0_3_0_gets_todays_attributes():
    class Quartic(priors.LogDensity):
        pass

    old = Quartic.__new__(Quartic)
    old.__setstate__(
        {**vars(distributions.Distribution(validate_args=False)), "_table": None}
        | {"_given": quartic, "_name": None, "_positive": False}
    )
    assert_close(old.log_prob(MU), Quartic(quartic).log_prob(MU))


def test_a_pickle_from_a_later_release_is_refused():
    with pytest.raises(FileError, match="Upgrade"):
        Site.__new__(Site).__setstate__({"version": 2, "arguments": {}})


@pytest.mark.parametrize("old", PICKLED_CLASSES)
def test_each_name_in_an_old_pickle_leads_to_its_class(old):
    module, _, name = old.rpartition(".")
    found = pickle.loads(f"cpriorwise.{module}\n{name}\n.".encode())
    if home := PICKLED_CLASSES[old]:
        assert found is pkgutil.resolve_name(f"priorwise.{home}")
