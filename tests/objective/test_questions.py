"""What the rest of the library asks of a loss, a family, a penalty or a prior."""

import pytest
import torch
from torch.distributions import Normal

import priorwise as pw
from priorwise import families, losses
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.penalties import ByName


def test_a_subclass_inherits_no_fast_path():
    class Doubled(losses.Gaussian):
        def __call__(self, output, target, **learned):
            return 2 * super().__call__(output, target, **learned)

    class Shifted(families.Gaussian):
        def draw(self, q, noise):
            return super().draw(q, noise) + 1

    assert losses.Gaussian().value_and_grad and Doubled().value_and_grad is None
    assert families.Gaussian().is_gaussian and not Shifted().is_gaussian


@pytest.mark.parametrize(
    ("noise", "expected"),
    [(None, (True, True, None)), (2.0, (True, False, 2.0)), ("input", (False, False, None))],
)
def test_a_robust_loss_answers_for_its_likelihood(noise, expected):
    likelihood = losses.Laplace(noise)
    robust = losses.BetaRobust(likelihood, 1.2)
    for loss in (likelihood, robust):
        assert (loss.output_in_target_units, loss.learns_noise, loss.fixed_noise) == expected
        assert loss.rescaled(4).fixed_noise == (0.5 if noise == 2 else None)
    assert likelihood.can_be_calibrated == (noise != 2) and not robust.can_be_calibrated


@pytest.mark.parametrize(
    ("loss", "shape"), [(losses.Categorical(1), (5, 4, 3)), (losses.Bernoulli(), (5, 3, 4, 2))]
)
def test_class_probabilities_have_the_classes_last(loss, shape):
    output = torch.randn(5, 3, 4)
    probs = loss.class_probs(loss.distribution(output))
    assert probs.shape == shape and loss.class_count(output) == shape[-1]
    torch.testing.assert_close(probs.sum(-1), torch.ones(shape[:-1]))


def test_a_penalty_splits_into_langevin_terms():
    kl, mmd = pw.KL(Normal(0.0, 1.0)), pw.MMD(Normal(0.0, 1.0))
    potential, temperature, repulsions = (2 * kl + 3 * mmd).langevin_terms()
    assert (potential.terms, temperature, repulsions) == (((2, kl),), 2, ((3, mmd),))
    with pytest.raises(ObjectiveError, match="no gradient flow"):
        pw.Fisher(Normal(0.0, 1.0)).langevin_terms()


def test_a_penalty_gives_up_and_takes_a_prior():
    kl = pw.KL(pw.FanIn())
    assert kl.kl_prior.depends_on_fan_in and pw.Penalty("mu**2").named_prior is None
    assert repr(kl.with_prior(kl.kl_prior.for_fan_in(4))) == "KL(Normal(0, 0.5))"
    assert kl.kl_prior == pw.FanIn()
    assert ByName({"bias": kl}).at_site(Site("bias", (1,))) is kl


def test_a_sum_is_separable_only_if_every_term_is():
    class Range(pw.Penalty):
        def value(self, q):
            return q.mu.max() - q.mu.min()

    family, separable = families.Gaussian(), pw.KL(Normal(0.0, 1.0)) + "mu**4" + torch.abs
    assert separable.is_separable(family)
    assert not Range().is_separable(family) and not (separable + Range()).is_separable(family)


@pytest.mark.parametrize("kind", [pw.KL, lambda prior: pw.Renyi(prior, 0.5)], ids=["KL", "Renyi"])
def test_a_sharp_limit_gives_the_pull_on_a_narrow_posterior(kind):
    prior, mu = Normal(0.0, 2.0), torch.tensor([0.0, 3.0], dtype=torch.float64)
    penalty = kind(prior)
    power, order = map(float, penalty.sharp_limit)
    expected = -power / order * prior.log_prob(mu).diff().item()
    assert penalty(mu, 1e-4).diff().item() == pytest.approx(expected, rel=1e-5)
    assert pw.Penalty("mu**2").sharp_limit is None
