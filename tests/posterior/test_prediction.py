"""Predictions against SciPy's mixtures."""

import numpy as np
import pytest
import torch
from objective.losses.catalogue import BUILT_IN, EVERY, ROWS, over, row_sums
from scipy import special, stats
from torch import distributions as d
from torch import nn
from torch.testing import assert_close

from priorwise import losses
from priorwise.errors import DataError, ObjectiveError
from priorwise.objective.losses import as_loss
from priorwise.posterior.prediction import prediction

DRAWS = 3
QUANTITIES = {name: case for name, case in EVERY.items() if case.kind != "label"}


def predict(case, loss=None):
    outputs = case.outputs(DRAWS)
    target = case.targets(outputs[0])
    return prediction(outputs, loss or case.loss, case.learned(), target.ndim), target


@over(EVERY)
def test_log_prob_is_the_mixtures(case):
    p, y = predict(case)
    each = [row_sums(case.log_densities(output, y)) for output in p.outputs]
    np.testing.assert_allclose(p.log_prob(y), special.logsumexp(each, 0) - np.log(DRAWS), rtol=1e-9)


@over(QUANTITIES | {"bernoulli": BUILT_IN["bernoulli"]})
def test_moments_split_into_model_and_noise(case):
    p, _ = predict(case)
    twin = case.twin(p.outputs.numpy())
    np.testing.assert_allclose(p.mean, twin.mean().mean(0))
    np.testing.assert_allclose(p.model_std, twin.mean().std(0))
    np.testing.assert_allclose(p.noise_std**2, twin.var().mean(0))
    np.testing.assert_allclose(p.std**2, twin.var().mean(0) + twin.mean().var(0))


@over(QUANTITIES)
def test_intervals_invert_the_mixtures_cdf(case):
    p, _ = predict(case)
    twin = case.twin(p.outputs.numpy())
    for probability, end in zip([0.025, 0.975], p.interval(0.95), strict=True):
        reached = twin.cdf(end.numpy()).mean(0)
        if case.kind == "real":
            np.testing.assert_allclose(reached, probability, atol=1e-7)
        else:
            assert (end % 1 == 0).all() and (reached >= probability).all()
            assert (twin.cdf(end.numpy() - 1).mean(0) < probability).all()


@over(QUANTITIES)
def test_samples_follow_the_mixture(case):
    p, y = predict(case)
    samples, twin = p.sample(4_000, seed=0), case.twin(p.outputs.numpy())
    assert samples.shape == (4_000, *y.shape)
    np.testing.assert_allclose((samples <= y).double().mean(0), twin.cdf(y).mean(0), atol=0.035)


def test_a_seed_fixes_samples_and_leaves_torchs_generator_alone():
    p, _ = predict(BUILT_IN["categorical"])
    state = torch.get_rng_state()
    samples = p.sample(4_000, seed=1)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(samples, p.sample(4_000, seed=1))
    assert not torch.equal(p.sample(50), p.sample(50))
    assert_close(nn.functional.one_hot(samples).double().mean(0), p.probs, rtol=0, atol=0.03)


def test_the_rows_of_a_sample_share_their_weights():
    outputs = torch.tensor([[-100.0] * 4, [100.0] * 4])
    samples = prediction(outputs, losses.Gaussian(1), {}, 1).sample(50, seed=0)
    assert set(samples.sign().sum(1).tolist()) == {-4, 4}


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_float32_quantiles_at_any_scale(scale):
    p = prediction(torch.full((2, 1), 3 * scale), losses.Laplace(scale), {}, 1)
    assert float(p.quantile(0.01)) == pytest.approx(stats.laplace(3, 1).ppf(0.01) * scale, rel=1e-4)


@pytest.mark.parametrize("df", [0.5, 1, 2])
def test_a_heavy_tail_has_a_centre_and_intervals_but_no_finite_sd(df):
    p = prediction(torch.full((2, 1), 3.0), losses.StudentT(df, 2), {}, 1)
    assert p.mean == 3 and p.std == torch.inf
    assert [*map(float, p.interval(0.9))] == pytest.approx(
        stats.t(df, 3, 2).interval(0.9), rel=1e-4
    )


@pytest.mark.parametrize("name", ["categorical", "bernoulli"])
def test_probabilities_labels_and_entropies(name):
    p, y = predict(BUILT_IN[name])
    binary, logits = name == "bernoulli", p.outputs.numpy()
    each = special.softmax(np.stack([0 * logits, logits], -1) if binary else logits, -1)
    probs = each.mean(0)
    np.testing.assert_allclose(p.probs, probs[..., 1] if binary else probs)
    np.testing.assert_array_equal(p.labels, probs.argmax(-1))
    np.testing.assert_allclose(p.entropy, stats.entropy(probs, axis=-1))
    np.testing.assert_allclose(p.noise_entropy, stats.entropy(each, axis=-1).mean(0))
    np.testing.assert_allclose(p.model_entropy, stats.entropy(each, probs[None], axis=-1).mean(0))
    assert p.labels.shape == y.shape
    with pytest.raises(ObjectiveError, match="no order"):
        p.interval()


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("categorical", losses.Categorical(class_weight=[1, 2, 3, 4])),
        ("categorical", losses.GammaRobust(losses.Categorical(), 1.5)),
        ("categorical", losses.FromDistribution(lambda o: d.Categorical(logits=o))),
        ("bernoulli", losses.Bernoulli(pos_weight=5)),
        ("bernoulli", losses.FromDistribution(lambda o: d.Bernoulli(o.sigmoid()))),
        ("t-learned", losses.BetaRobust(losses.StudentT(), 1.5)),
    ],
)
def test_weights_and_wrappers_do_not_change_a_prediction(name, loss):
    (plain, y), (p, _) = predict(BUILT_IN[name]), predict(BUILT_IN[name], loss)
    assert_close((p.log_prob(y), p.mean, p.std), (plain.log_prob(y), plain.mean, plain.std))
    assert p.metrics(y) == pytest.approx(plain.metrics(y))


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize(
    ("output", "target"), [((), ()), ((1,), ()), ((), (1,)), ((1,), (1,)), ((1, 2, 3), (2, 3))]
)
def test_results_take_the_targets_shape(rows, output, target):
    outputs, shape = torch.zeros(DRAWS, rows, *output), (rows, *target)
    p = prediction(outputs, losses.Poisson(), {}, len(shape))
    b = prediction(outputs, losses.Bernoulli(), {}, len(shape))
    results = [p.mean, p.model_std, p.std, *p.interval(), p.sample(2)[0]]
    results += [b.probs, b.labels, b.model_entropy, b.std, b.sample()[0]]
    assert {tuple(result.shape) for result in results} == {shape}
    assert (
        p.log_prob(np.ones(shape, int)).shape == b.log_prob(np.ones(shape, bool)).shape == (rows,)
    )


def test_a_function_gives_the_models_spread_and_nothing_made_up():
    p, y = predict(BUILT_IN["gaussian-fixed"], as_loss(nn.L1Loss(reduction="none")))
    assert_close((p.mean, p.model_std), (p.outputs.mean(0), p.outputs.std(0, correction=0)))
    assert p.metrics(y) == {"loss": pytest.approx(float((p.outputs - y).abs().sum(-1).mean()))}
    for ask in p.interval, p.sample, lambda: p.std, lambda: p.log_prob(y):
        with pytest.raises(ObjectiveError, match="L1Loss is not a likelihood"):
            ask()
    with pytest.raises(ObjectiveError, match="no classes"):
        _ = p.probs


def from_distribution(function, outputs, target_axes=1):
    return prediction(outputs, losses.FromDistribution(function), {}, target_axes)


def test_what_a_distribution_lacks_is_refused_or_left_out():
    outputs, y = torch.zeros(2, 3), torch.ones(3)
    cauchy = from_distribution(lambda o: d.Cauchy(o, 1), outputs)
    assert_close(cauchy.quantile(0.75), y)
    assert set(cauchy.metrics(y)) == {"nll", "coverage"}
    with pytest.raises(ObjectiveError, match="Cauchy does not define a mean"):
        _ = cauchy.mean
    angle = from_distribution(lambda o: d.VonMises(o, 1), outputs)
    assert set(angle.metrics(y)) == {"nll", "rmse"}
    with pytest.raises(ObjectiveError, match="VonMises does not define a cdf"):
        angle.interval()


def test_marginal_intervals_of_a_correlated_gaussian():
    covariance = torch.tensor([[1.0, 1.5], [1.5, 4.0]])
    p = from_distribution(lambda o: d.MultivariateNormal(o, covariance), torch.zeros(2, 3, 2), 2)
    assert_close(p.quantile(stats.norm.cdf(1)), torch.tensor([[1.0, 2.0]] * 3))


def test_intervals_of_a_mixture_density_network():
    def mixture(output):
        return d.MixtureSameFamily(d.Categorical(logits=0 * output), d.LogNormal(output, 0.1))

    p = from_distribution(mixture, torch.tensor([[[0.0, 3.0]]]))
    assert [*map(float, p.interval(0.5))] == pytest.approx([1, np.exp(3)], rel=1e-4)


def test_a_support_that_moves_with_the_draws():
    p = from_distribution(lambda o: d.Uniform(o, o + 1), torch.tensor([[2.0], [5.0]]))
    assert [*map(float, p.interval(0.5))] == pytest.approx([2.5, 5.5])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.ones((ROWS + 1, 2)), "has 5 rows"),
        (np.ones((ROWS, 3)), "calls for"),
        (np.full((ROWS, 2), np.nan), "NaN"),
        (-np.ones((ROWS, 2)), "not a count"),
    ],
)
def test_bad_targets_are_refused(y, message):
    with pytest.raises(DataError, match=message):
        predict(BUILT_IN["poisson"])[0].log_prob(y)


@pytest.mark.parametrize("probability", [1e-9, 1e-6, 1 - 1e-6, 1 - 1e-9])
@pytest.mark.parametrize(
    ("loss", "twin"),
    [
        (losses.Gaussian(2.0), stats.norm(1, 2)),
        (losses.Laplace(2.0), stats.laplace(1, 2)),
        (losses.Poisson(), stats.poisson(np.e)),
    ],
    ids=["gaussian", "laplace", "poisson"],
)
def test_far_quantiles_are_accurate_in_float32(loss, twin, probability):
    found = prediction(torch.ones(2, 1), loss, {}, 1).quantile(probability)
    assert_close(found, torch.tensor([twin.ppf(probability)]).float())
