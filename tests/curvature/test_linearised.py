"""The linearised Gaussian and its predictions, against dense linear algebra and integration."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import nn
from torch.distributions import MultivariateNormal, Normal
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise import losses
from priorwise.curvature import GaussianPrior, Jacobians, linearise, output_moments
from priorwise.data.sources import as_source
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.info import inspect_model
from priorwise.models.units import Units
from priorwise.objective.families import Linearised
from priorwise.objective.spectral import SpectralCovariance
from priorwise.posterior.linearised import Marginals
from priorwise.posterior.prediction.marginal import MarginalOutputs, marginal_prediction

close = torch.testing.assert_close


def network(outputs=2, dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, outputs)).to(dtype)


def rows(count, outputs=2, dtype=torch.float64):
    x = torch.randn(count, 3, dtype=dtype, generator=torch.Generator().manual_seed(count))
    return x, x[:, :outputs].sin()


def jacobian(model, x):
    weights = dict(model.named_parameters())
    found = torch.func.jacrev(lambda w: torch.func.functional_call(model, w, (x,)))(weights)
    return torch.cat([each.detach().flatten(2) for each in found.values()], 2)


def fitted(model, data, noise=0.3, **options):
    defaults = {
        "loss": losses.Gaussian(noise),
        "penalty": pw.KL(Normal(0.0, 2.0)),
        "family": "linearised",
        "epochs": 0,
        "pretrained": False,
    }
    return pw.fit(model, data, seed=0, progress=False, **defaults | options)


def dense_covariance(model, x, noise=0.3, weight=1.0):
    j = (jacobian(model, x) * torch.as_tensor(weight).sqrt().view(-1, 1, 1)).flatten(0, 1)
    return torch.linalg.inv(j.T @ j / noise**2 + torch.eye(j.shape[1]) / 4)


@pytest.mark.parametrize("count", [5, 60])  # fewer rows than weights, and more
def test_the_covariance_and_the_predictions_are_the_dense_ones(count):
    data, (x, y) = rows(count), rows(7)
    weight = (torch.arange(count) % 3).double()
    posterior = fitted(network(), data, factor=0.5, sample_weight=weight, epochs=2)
    model = posterior.mean_model()
    expected = dense_covariance(model, data[0], weight=weight / 0.5)
    close(posterior.covariance(), expected)
    close(torch.cat([sd.flatten() for sd in posterior.std.values()]), expected.diag().sqrt())
    j, p = jacobian(model, x), posterior.predict(x)
    exact = MultivariateNormal(model(x).detach(), j @ expected @ j.mT + 0.09 * torch.eye(2))
    close((p.mean, p.std, p.log_prob(y)), (exact.mean, exact.stddev, exact.log_prob(y)))
    close(p.interval(0.9)[1], exact.mean + stats.norm.ppf(0.95) * exact.stddev)
    low, high = p.interval(0.3)
    scores = posterior.evaluate((x, y), level=0.3, batch_size=3)
    assert scores["coverage"] == pytest.approx(((low < y) & (y < high)).double().mean())
    assert scores["nll"] == pytest.approx(-exact.log_prob(y).mean())
    draws = torch.cat([w.flatten(1) for w in posterior.sample(20_000, seed=0).values()], 1)
    close(draws.T.cov(), expected, atol=0.15, rtol=0)


def test_a_linear_model_gets_its_conjugate_posterior():
    x, y = rows(40, 1)
    posterior = fitted(nn.Linear(3, 1).double(), (x, y), epochs=300)
    design = torch.cat([x, torch.ones(40, 1)], 1)
    covariance = torch.linalg.inv(design.T @ design / 0.09 + torch.eye(4) / 4)
    close(posterior.covariance(), covariance)
    close(posterior.blocks[0].mu, (covariance @ design.T @ y / 0.09)[:, 0], atol=2e-3, rtol=0)


def test_noise_free_data_leave_the_sd_of_their_noise_in_float32():
    x, y = rows(8, 1, torch.float32)
    p = fitted(network(1, torch.float32), (x, y), noise=1e-4).predict(x)
    close(p.model_std, torch.full_like(y, 1e-4), rtol=0.02, atol=0)


def test_a_loader_and_a_subset_of_the_weights():
    x, y = rows(30)
    posterior = fitted(network(), DataLoader(TensorDataset(x, y), 7), random="last")
    j = jacobian(posterior.mean_model(), x)[..., 24:].flatten(0, 1)
    expected = torch.linalg.inv(j.T @ j / 0.09 + torch.eye(14) / 4)
    close(posterior.covariance("2.weight", "2.bias"), expected)
    assert not posterior.std["0.weight"].any()


def test_a_sample_of_sorted_rows_is_rescaled():
    x, y = rows(4000, 1)
    x = x[x[:, 0].argsort()]
    loader = DataLoader(TensorDataset(x, y), 50)
    found = fitted(nn.Linear(3, 1).double(), loader, family=Linearised(rows=500)).std
    close(found, fitted(nn.Linear(3, 1).double(), loader).std, rtol=0.1, atol=0)


def test_a_padding_row_stays_fixed():
    model = nn.Sequential(nn.Embedding(4, 2, padding_idx=0), nn.Flatten(), nn.Linear(4, 1))
    x = torch.arange(20).view(10, 2) % 4
    posterior = fitted(model, (x, torch.randn(10)))
    assert not posterior.sample(3)["0.weight"][:, 0].any()
    p = posterior.predict(x, 512)
    close(p.outputs.std(0)[:, 0], p.model_std, rtol=0.15, atol=0)


@pytest.mark.parametrize("options", [{}, {"members": 2}, {"family": Linearised("kronecker", 3)}])
def test_draws_modules_files_and_pickles_agree(options, tmp_path):
    posterior = fitted(network(dtype=torch.float32), rows(9, 2, torch.float32), **options)
    x, y = rows(4, 2, torch.float32)
    many = posterior.predict(x, 512)
    close(many.outputs.mean(0), many.mean, atol=1e-4, rtol=0)
    close(many.outputs.std(0), many.model_std, rtol=0.17, atol=0)
    close(many.sample(4000, seed=0).std(0), many.std, rtol=0.17, atol=0)
    p, ensemble = posterior.predict(x, 4, seed=3), posterior.ensemble_model(4, seed=3)
    close(pickle.loads(pickle.dumps(ensemble))(x), p.outputs)
    posterior.save(tmp_path / "saved")
    loaded = pw.load(tmp_path / "saved", network(dtype=torch.float32))
    for copy in (loaded, pickle.loads(pickle.dumps(posterior))):
        again = pickle.loads(pickle.dumps(copy.predict(x, 4, seed=3)))
        close((again.outputs, again.log_prob(y)), (p.outputs, p.log_prob(y)))
    close(posterior.predict(x, mean_weights=True).mean, p.mean)
    assert "Linearised" in posterior.summary()


@pytest.mark.parametrize(("noise", "outputs"), [(None, 1), ("input", 2)])
def test_data_in_other_units_give_the_same_predictions_in_those(noise, outputs):
    x, y = rows(20, 1)
    x, y = ((each - each.mean(0)) / each.std(0) for each in (x, y))
    near, far = (
        fitted(network(outputs), (k * (x + 9), k * (y[:, 0] + 7)), noise, penalty=None, epochs=5)
        for k in (10, 1000)
    )
    p, q = near.predict(10 * (x + 9)), far.predict(1000 * (x + 9), 2)
    close((100 * p.mean, 100 * p.std), (q.mean, q.std), rtol=1e-3, atol=0)
    close(p.log_prob(10 * (y + 7)), q.log_prob(1000 * (y + 7)) + np.log(100), rtol=0, atol=1e-3)
    close(far.ensemble_model(2)(1000 * (x + 9)), q.outputs)
    drawn = far.predict(1000 * (x[:3] + 9), 512)
    close(drawn.outputs[..., 0].std(0), drawn.model_std, rtol=0.15, atol=0)


def test_an_ensemble_model_exports_for_any_number_of_rows():
    posterior = fitted(network(dtype=torch.float32), rows(9, 2, torch.float32))
    x = rows(6, 2, torch.float32)[0]
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("rows")}
    program = torch.export.export(posterior.ensemble_model(2), (x,), dynamic_shapes=shapes)
    close(program.module()(x[:4]), posterior.predict(x[:4], 2).outputs)


@pytest.mark.parametrize("family", ["linearised", Linearised("kronecker", 3), "gaussian"])
@pytest.mark.parametrize("loss", [losses.Gaussian(0.3), losses.Categorical()], ids=repr)
def test_predictions_are_differentiable_in_their_inputs(family, loss):
    x, y = rows(9)
    data = x, y.argmax(1) if loss.predicts_labels else y
    posterior = fitted(network(), data, loss=loss, family=family, init_sigma=0.1)

    def summaries(at):
        p = posterior.predict(at, 4)
        return p.mean, p.model_std, p.std, p.outputs

    close(summaries(x.clone().requires_grad_()), summaries(x))
    assert torch.autograd.gradcheck(summaries, x[:2].clone().requires_grad_(), fast_mode=True)


def test_a_posterior_as_a_prior_keeps_its_information():
    (x, y), model = rows(12), network()
    first = fitted(model, (x[:5], y[:5]))
    second = fitted(model, (x[5:], y[5:]), penalty=pw.KL(first.as_prior()))
    close(second.covariance(), dense_covariance(first.mean_model(), x))
    full = fitted(model, (x, y), family="full", init_sigma=0.1)
    q, prior = (MultivariateNormal(p.blocks[0].mu, p.covariance()) for p in (full, first))
    found = pw.KL(first.as_prior()).value(full.blocks[0])
    close(found, torch.distributions.kl_divergence(q, prior))
    third = fitted(model, (x[5:], y[5:]), penalty=pw.KL(full.as_prior()))
    j = jacobian(third.mean_model(), x[5:]).flatten(0, 1)
    close(third.covariance(), torch.linalg.inv(j.T @ j / 0.09 + q.precision_matrix))


def test_compression_starts_from_the_conditional_sds():
    data = rows(30)
    posterior = fitted(network(), data, epochs=20)
    (q,) = posterior.blocks
    close(q.family.independent_scales(q), posterior.covariance().inverse().diag().rsqrt())
    pruned = posterior.prune(0.5, data, epochs=2, progress=False).model
    assert sum(int((pruned[i].weight == 0).sum()) for i in (0, 2)) == 15
    assert len(posterior.quantize(2).model[0].weight.unique()) <= 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": "abs(mu)"}, "not quadratic"),
        ({"penalty": "0"}, "curve upward"),
        ({"factor": 0}, "no spread"),
        ({"family": {"0": "linearised"}}, "only points"),
    ],
)
def test_what_gives_no_gaussian_is_refused(options, message):
    with pytest.raises(ObjectiveError, match=message):
        fitted(network(), rows(5), **options)


def block_for(model, x, y, family, earlier=None):
    sites, like = inspect_model(model).sites, x.new_zeros(0)
    scale = torch.cat([x.new_full((site.size,), site.spread) for site in sites])
    source = as_source((x, y), like, "the data")
    prior = GaussianPrior(scale, earlier)
    return linearise(model, sites, losses.Gaussian(0.3), {}, source, prior, family=family)


def test_a_kronecker_block_is_exact_for_one_dense_layer():
    model, (x, y) = nn.Linear(3, 2).double(), rows(20)
    found, exact = (
        SpectralCovariance.of(block_for(model, x, y, Linearised(structure)))
        for structure in ("kronecker", "exact")
    )
    close(found.among(torch.arange(8)), exact.among(torch.arange(8)), atol=3e-3, rtol=0)
    assert found.effective_parameters() == pytest.approx(exact.effective_parameters(), rel=0.02)


@pytest.mark.parametrize("rank", [1, 3, 128])
def test_kronecker_blocks_have_the_curvature_along_their_directions(rank):
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.LayerNorm(9), nn.Linear(9, 2)
    model, x = nn.Sequential(*layers).double(), torch.randn(25, 2, 4).double()
    q = block_for(model, x, torch.zeros(25, 2), Linearised("kronecker", rank))
    covariance, j = SpectralCovariance.of(q), jacobian(model, x)
    dense = covariance.among(torch.arange(q.size))
    close((covariance.variances(), covariance.log_det()), (dense.diag(), dense.logdet()))
    close(covariance.precisions(), dense.inverse().diag())
    roots = covariance.deviations(torch.eye(q.size).double())
    close(roots.T @ roots, dense)
    batch = next(as_source((x, x), x, "x").batches(25))
    close(output_moments(Jacobians(model, q.sites, batch), covariance, batch)[1], j @ dense @ j.mT)
    # Each eigenvalue is the mean of the true curvature over its directions, so these traces agree.
    whitened = j.flatten(0, 1) * covariance.scale / 0.3
    eigenvalues, counts = covariance.spectrum()
    found = (covariance.transformed(whitened, torch.log1p) * whitened).sum()
    close(found, counts @ (eigenvalues * eigenvalues.log1p()))
    wider = covariance.rescaled(prior_scale=2.0, curvature=0.25)
    close(wider.among(torch.arange(q.size)), 4 * dense)
    twice = block_for(model, x, torch.zeros(25, 2), Linearised("kronecker", rank), covariance)
    close(
        SpectralCovariance.of(twice).spectrum()[0] @ counts,
        2 * eigenvalues @ counts,
        rtol=0.15,
        atol=0,
    )


def from_marginal(loss, mean, covariance):
    mean, covariance = torch.tensor([[mean]]), torch.tensor([[covariance]])
    return marginal_prediction(
        MarginalOutputs(Marginals(mean, covariance), loss, Units(), 2, None), loss, {}, 1
    )


def integral(function, mean, sd, peak):
    def weighted(f):
        return function(f) * stats.norm.pdf(f, mean, sd)

    ends = np.unique([mean - 9 * sd, peak - 0.05, peak, peak + 0.05, mean + 9 * sd])
    return sum(integrate.quad(weighted, *pair)[0] for pair in itertools.pairwise(ends))


@pytest.mark.parametrize("sd", [0.002, 3.0])
@pytest.mark.parametrize(
    ("loss", "given", "y", "peak"),
    [
        (losses.StudentT(3, 0.002), lambda f: stats.t(3, f, 0.002), 1.01, 1.01),
        (losses.Laplace(0.002), lambda f: stats.laplace(f, 0.002), 1.01, 1.01),
        (losses.Poisson(), lambda f: stats.poisson(np.exp(f)), 40, np.log(40)),
        (
            losses.FromDistribution(lambda f: torch.distributions.Gamma(900.0, 900 / f.exp())),
            lambda f: stats.gamma(900, scale=np.exp(f) / 900),
            2.9,
            np.log(2.9),
        ),
    ],
)
def test_a_narrow_likelihood_is_integrated_over_the_marginal(loss, given, y, peak, sd):
    p = from_marginal(loss, [1.0], [[sd**2]])
    density = "pmf" if isinstance(y, int) else "pdf"
    expected = integral(lambda f: getattr(given(f), density)(y), 1.0, sd, peak)
    assert float(p.log_prob([y])) == pytest.approx(np.log(expected), abs=0.03)


def test_a_predicted_noise_is_integrated_too():
    p = from_marginal(losses.Gaussian("input"), [0.0, -5.0], [[4.0, 0.1], [0.1, 0.01]])
    assert float(p.log_prob([3.0])) == pytest.approx(stats.norm.logpdf(3, 0, 2), abs=0.03)
    assert float(p.quantile(0.9)) == pytest.approx(stats.norm.ppf(0.9, 0, 2), abs=0.05)


def test_counts_have_log_normal_moments_near_the_data_and_finite_ones_far_away():
    near, far = (from_marginal(losses.Poisson(), [2.0], [[v]]) for v in (0.25, 2500.0))
    rate = stats.lognorm(0.5, scale=np.exp(2))
    assert float(near.mean) == pytest.approx(rate.mean(), rel=0.005)
    assert float(near.model_std) == pytest.approx(rate.std(), rel=0.03)
    assert float(far.mean) < 100 * np.exp(2)
    assert torch.stack([far.std, *far.interval(), far.log_prob([3])]).isfinite().all()


def test_class_probabilities_are_those_of_monte_carlo():
    torch.manual_seed(0)
    mean, root = torch.randn(3), 2 * torch.randn(3, 3)
    logits = mean + torch.randn(200_000, 3) @ root.T
    p = from_marginal(losses.Categorical(), mean.tolist(), (root @ root.T).tolist())
    close(p.probs[0], logits.softmax(1).mean(0), atol=0.01, rtol=0)
    close(p.log_prob([1]), p.probs[:, 1].log())
    p = from_marginal(losses.Bernoulli(), mean.tolist(), (root @ root.T).tolist())
    close(p.probs[0], logits.sigmoid().mean(0), atol=0.005, rtol=0)
    close(p.log_prob([[1, 1, 1]])[0], logits.sigmoid().prod(1).mean().log(), atol=0.05, rtol=0)
