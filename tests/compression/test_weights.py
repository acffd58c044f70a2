import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import LinearProblem, blobs, fit, flat, mlp
from torch import nn
from torch.distributions import Normal
from torch.nn import functional

import priorwise as pw
from priorwise.compression.retraining import CompressionPenalty
from priorwise.compression.working_copy import WorkingCopy
from priorwise.errors import DataError, ModelError, ObjectiveError

MATRICES = ("0.weight", "2.weight", "4.weight")
QUIET = {"progress": False}


def spirals(rows=400, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y, radius = torch.arange(rows) % 3, torch.rand(rows, generator=generator)
    angle = 4 * radius + 2 * math.pi * y / 3
    return (0.3 + 2 * radius)[:, None] * torch.stack([angle.cos(), angle.sin()], 1), y


@functools.cache
def network():
    return fit(mlp(2, 32, 32, 3), spirals(), factor=0.03, epochs=150)


def matrices(values):
    return flat({name: values[name] for name in MATRICES})


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(0.3, 1), st.sampled_from(["snr", "magnitude"]))
def test_pruning_keeps_exactly_the_best_weights(keep, by):
    posterior = network()
    model, report = posterior.prune(keep, by=by)
    mean, left = matrices(posterior.mean), matrices(model.state_dict())
    scores = mean.abs() / (matrices(posterior.std) if by == "snr" else 1)
    best = np.argsort(-scores.numpy())[: round(keep * len(mean))]
    assert sorted(best) == left.nonzero().flatten().tolist()
    assert torch.equal(left[best], mean[best])
    assert torch.equal(model[2].bias, posterior.mean["2.bias"])
    assert report.kept == len(best) / len(mean)


def test_a_threshold_names_and_the_last_weight_of_a_layer():
    posterior = network()
    model, report = posterior.prune(threshold=2, names="2")
    clear = posterior.mean["2.weight"].abs() > 2 * posterior.std["2.weight"]
    assert torch.equal(model[2].weight != 0, clear) and list(report.entries) == ["2.weight"]
    assert torch.equal(model[0].weight, posterior.mean["0.weight"])
    assert [e.nonzero for e in posterior.prune(1e-9).report.entries.values()] == [1, 1, 1]


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_rounding_takes_the_nearest_point_of_the_grid(bits):
    posterior = network()
    model, report = posterior.quantize(bits)
    for name, entry in report.entries.items():
        grid = entry.step * torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1))
        nearest = grid[(posterior.mean[name][..., None] - grid).abs().argmin(-1)]
        torch.testing.assert_close(model.get_parameter(name), nearest)
        assert entry.bits == bits


def test_a_given_step_sets_the_bits():
    model, report = network().quantize(step={"0": 0.25, "*": 0.01})
    codes = model[0].weight.detach() / 0.25
    assert torch.equal(codes, (network().mean["0.weight"] / 0.25).round())
    half = 2 ** (report.entries["0.weight"].bits - 1)
    assert -half <= codes.min() and codes.max() < half
    assert codes.min() < -half / 2 or codes.max() >= half / 2


@pytest.mark.parametrize(("method", "amount"), [("prune", 0.08), ("quantize", 2)])
def test_retraining_recovers_what_one_step_loses(method, amount):
    compress, (x, y) = getattr(network(), method), spirals(seed=1)
    at_once = compress(amount, validation=(x, y)).report
    model, report = compress(amount, spirals(), validation=(x, y), **QUIET)
    assert report.before["accuracy"] > 0.97 and report.after["accuracy"] > 0.95
    assert report.after["nll"] < at_once.after["nll"] / 2
    assert report.after["nll"] == pytest.approx(functional.cross_entropy(model(x), y).item(), 1e-4)
    assert report.epochs == 150 and "validation" in str(report)
    if method == "prune":
        assert report.kept == at_once.kept
    else:
        assert all(len(model.get_parameter(name).unique()) <= 4 for name in MATRICES)


@pytest.mark.parametrize("epochs", [1, 2, 3])
def test_few_epochs_still_reach_the_target(epochs):
    model, report = network().quantize(3, spirals(), keep=0.3, epochs=epochs, **QUIET)
    assert report.epochs == 2 * epochs and 0.1 < report.kept <= 0.3
    assert all(len(model.get_parameter(name).unique()) <= 8 for name in MATRICES)


@pytest.mark.parametrize("family", ["gaussian", "full", "dirac"])
def test_a_pruned_regression_is_the_exact_fit_on_the_remaining_inputs(family):
    problem = LinearProblem(inputs=6, correlation=0.6)
    posterior, prior = problem.fit(family=family, epochs=150), pw.KL(Normal(0.0, problem.prior_sd))
    options = {"by": "magnitude", "penalty": prior, "epochs": 600, **QUIET}
    found = flat(posterior.prune(0.5, (problem.x, problem.y), **options).model.state_dict())
    left = found != 0
    exact = torch.linalg.solve(
        problem.precision[left][:, left], (problem.precision @ problem.mean)[left]
    )
    assert left.sum() == 4 and (exact - problem.mean[left]).abs().max() > 0.1
    torch.testing.assert_close(found[left], exact, atol=0.01, rtol=0)


def test_the_learned_noise_is_that_of_the_compressed_model():
    problem = LinearProblem(inputs=6)
    posterior = fit(problem.model, (problem.x, problem.y), epochs=150)
    model, report = posterior.prune(0.34, (problem.x, problem.y), epochs=300, **QUIET)
    residual = (model(problem.x)[:, 0] - problem.y).square().mean().sqrt().item()
    assert report.after["rmse"] == pytest.approx(residual, 1e-4)
    assert residual > 1.2 * report.before["rmse"]
    assert report.learned["log_noise"].exp().item() == pytest.approx(residual, 0.1)


def test_a_penalty_that_is_not_given_again_is_not_forgotten():
    x = torch.randn(60, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 1, 0])
    data, known = (x, 2 * x[:, 0]), torch.tensor([[0.0, 0.0, 5.0]])
    loss, penalty = pw.losses.Gaussian(noise=0.3), {"weight": pw.KL(Normal(known, 0.5))}
    posterior = fit(mlp(3, 1)[0], data, loss=loss, penalty=penalty, epochs=200)
    weight = posterior.prune(0.67, data, **QUIET).model.weight
    assert weight[0].tolist() == pytest.approx([2, 0, 5], abs=0.1)


@pytest.mark.parametrize("family", ["gaussian", "laplace"])
def test_the_cosine_penalty_turns_a_gaussian_prior_into_the_periodic_one(family):
    posterior = fit(mlp(4, 3), blobs(), family=family, init_sigma=0.03, epochs=0)
    state, (q,) = WorkingCopy(posterior).states["0.weight"], posterior.blocks
    cosine = CompressionPenalty({"0.weight": state}, 1.0, {"0.weight": 0.2}, 3.0).form(
        q.family, state.site
    )
    tilted = cosine(state.mean, state.sigma, q.family) + pw.KL(Normal(0, 1))(
        state.mean, state.sigma, family
    )
    gap = tilted - pw.KL(pw.priors.Periodic(0.2, 3.0))(state.mean, state.sigma, family)
    assert gap.std() < 1e-4 < tilted.std()


def test_sizes_are_counted_as_packed():
    floats, biases = 4 * (64 + 1024 + 96), 4 * 67
    whole = network().prune(1).report
    assert whole.bytes_before == floats + biases >= whole.bytes_after
    model, report = network().prune(0.5, names="2")
    assert report.bytes_after == floats + biases - 4 * 512 + 1024 // 8
    assert report.parameters_after == sum(p.numel() for p in model.parameters())
    assert network().quantize(8).report.bytes_after <= floats // 4 + biases + 3 * 4
    assert report.after == {} and report.scored_on is None


def test_validation_data_do_not_change_the_result():
    network()  # it is made once, which moves the generator
    options, state = {"epochs": 4, **QUIET}, torch.get_rng_state()
    first = network().prune(0.2, spirals(), **options).model
    with torch.inference_mode():
        second = network().prune(0.2, spirals(), validation=spirals(seed=3), **options).model
    third = network().prune(0.2, spirals(), seed=5, **options).model
    assert torch.equal(first[2].weight, second[2].weight) and not second[2].weight.is_inference()
    assert not torch.equal(first[2].weight, third[2].weight)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("prune", {}, "either keep"),
        ("prune", {"keep": 0.5, "threshold": 1}, "either keep"),
        ("prune", {"keep": 5}, "5% is 0.05"),
        ("prune", {"keep": 0}, "above 0"),
        ("prune", {"keep": math.nan}, "finite"),
        ("prune", {"keep": 0.5, "unit": "rows"}, "'weights' or 'neurons'"),
        ("prune", {"keep": 0.5, "by": "size"}, "'snr' or 'magnitude'"),
        ("prune", {"keep": 0.5, "names": "head"}, "matches no"),
        ("prune", {"keep": 0.5, "names": []}, "name pattern"),
        ("prune", {"keep": 0.5, "epochs": 3}, "Give the training data"),
        ("prune", {"keep": 0.5, "members": 3}, "no option"),
        ("quantize", {}, "Give bits"),
        ("quantize", {"bits": 1}, "2 or more"),
        ("quantize", {"bits": 2.5}, "whole number"),
        ("quantize", {"bits": 32}, "16 or fewer"),
        ("quantize", {"step": -1}, "above 0"),
        ("quantize", {"step": 100}, "smaller step"),
        ("quantize", {"step": 1e-30}, "larger step"),
        ("quantize", {"step": {"0": 0.1}}, "no step"),
    ],
)
def test_senseless_settings_are_refused(method, options, message):
    with pytest.raises(ObjectiveError, match=message):
        getattr(network(), method)(**options)


def test_posteriors_and_data_that_do_not_suit_are_refused():
    with pytest.raises(DataError, match="shape"):
        network().prune(0.5, blobs())
    with pytest.raises(ObjectiveError, match="by='magnitude'"):
        fit(mlp(4, 3), blobs(), family="dirac", epochs=0).prune(0.5)
    ensemble = fit(mlp(4, 5, 3), blobs(), members=2, factor=1, epochs=0)
    with pytest.raises(ObjectiveError, match=r"member\(0\)"):
        ensemble.quantize(4)
    assert ensemble.member(1).prune(0.2).report.kept == 0.2
    with pytest.raises(ModelError, match="No hidden layer"):
        fit(nn.Linear(4, 3), blobs(), epochs=0).prune(0.5, unit="neurons")


def test_a_statistical_models_vector_is_pruned_by_name():
    x = torch.randn(80, 4, generator=torch.Generator().manual_seed(0))
    data = x, 3 * x[:, 1] + 0.1 * x[:, 0].flip(0)
    model = pw.Model(lambda x, w, gain: gain * (x @ w), w=torch.ones(4), gain=pw.Positive(1.0))
    posterior = fit(model, data, family="gaussian", epochs=200)
    with pytest.raises(ModelError, match=r"names=\[...\].*'w'"):
        posterior.prune(0.25)
    small, report = posterior.prune(0.25, data, names="*", **QUIET)
    assert small.w.nonzero().tolist() == [[1]] and report.after["rmse"] < 0.15


def test_pretrained_weights_stay_near_their_values_unless_released():
    posterior = fit(network().mean_model(), spirals(), pretrained=True, epochs=1)

    def moved(**options):
        model = posterior.prune(1, spirals(), epochs=20, **QUIET, **options).model
        return (matrices(model.state_dict()) - matrices(posterior.mean)).norm()

    assert moved() < min(0.1 * matrices(posterior.mean).norm(), moved(pretrained=False) / 3)
