"""`FunctionKL`, against scikit-learn's exact Gaussian processes."""

import math

import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from torch import nn

import priorwise as pw
from priorwise.engine.function_space.evidence import Evidence
from priorwise.errors import ObjectiveError
from priorwise.objective.priors import GaussianProcess

QUIET = {"seed": 0, "progress": False}


def network(inputs=1, outputs=1, width=24):
    torch.manual_seed(0)
    hidden = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def waves(rows=40, cycles=3):
    """A yearly signal, far from standard in both its inputs and its targets."""
    generator = torch.Generator().manual_seed(0)
    x = 2000 + cycles * torch.rand(rows, 1, generator=generator, dtype=torch.float64)
    noise = torch.randn(rows, generator=generator)
    return x, 400 + 10 * torch.sin(2 * math.pi * x[:, 0]) + noise


def assert_like_the_exact_process(posterior, kernel, data, at):
    exact = GaussianProcessRegressor(kernel, alpha=1.0, optimizer=None).fit(data[0], data[1] - 400)
    mean, sd = map(torch.from_numpy, exact.predict(at, return_std=True))
    found = posterior.predict(at)
    assert ((found.mean - 400 - mean) / sd).abs().max() < 1.5
    assert (found.model_std / sd).log().abs().max() < math.log(1.4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (GaussianProcess("RBF", lengthscale=[1, 2], variance=4), 4 * kernels.RBF([1, 2])),
        (GaussianProcess("matern", length_scale=2), kernels.Matern(2, nu=2.5)),
        (GaussianProcess("Matérn 3/2"), kernels.Matern(nu=1.5)),
        (GaussianProcess("matern", nu=0.5), kernels.Matern(nu=0.5)),
        (
            GaussianProcess("linear + smooth * matern"),
            kernels.DotProduct() + kernels.RBF() * kernels.Matern(nu=2.5),
        ),
        (GaussianProcess(lambda a, b: (a @ b.T + 1) ** 2), kernels.DotProduct() ** 2),
    ],
)
def test_kernels_are_scikit_learns(ours, theirs):
    x = torch.randn(6, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(
        ours.covariance(x, x[:4]), torch.from_numpy(theirs(x.numpy(), x[:4].numpy())), atol=1e-6
    )


def test_a_periodic_prior_extrapolates_as_the_exact_process_does(tmp_path):
    process = GaussianProcess("periodic", period=1, length_scale=1.5, amplitude=10, mean=400)
    options = {"loss": pw.losses.Gaussian(1.0), "penalty": pw.FunctionKL(process), "epochs": 1000}
    posterior = pw.fit(network(), waves(), **options, **QUIET)
    future = torch.linspace(2003, 2004.2, 25, dtype=torch.float64)[:, None]
    kernel = 100 * kernels.ExpSineSquared(1.5, 1.0)
    assert_like_the_exact_process(posterior, kernel, waves(), future)

    posterior.save(tmp_path / "saved")
    loaded = pw.load(tmp_path / "saved", network())
    assert torch.equal(loaded.predict(future).std, posterior.predict(future).std)
    assert "periodic" in loaded.summary()


def test_a_smooth_prior_returns_to_its_mean_and_amplitude_away_from_the_data():
    process = GaussianProcess(length_scale=0.4, amplitude=10, mean=400)
    penalty, data = pw.FunctionKL(process, context=(1999, 2003)), waves(20, cycles=1)
    posterior = pw.fit(
        network(), data, loss=pw.losses.Gaussian(1.0), penalty=penalty, epochs=400, **QUIET
    )
    everywhere = torch.linspace(1999.1, 2002.9, 40, dtype=torch.float64)[:, None]
    assert_like_the_exact_process(posterior, 100 * kernels.RBF(0.4), data, everywhere)


def test_settings_left_out_maximise_the_evidence():
    x, y = waves(80)
    evidence = Evidence(pw.losses.Gaussian(), x, y, torch.ones_like(y), y[:, None], None)
    prior, learned = evidence.best(GaussianProcess())
    start = kernels.ConstantKernel(50.0) * kernels.RBF(0.3) + kernels.WhiteKernel(1.0)
    exact = GaussianProcessRegressor(start).fit(x, y - y.mean()).kernel_
    ((kernel,),) = prior.process.terms
    assert kernel.length_scale == pytest.approx(exact.k1.k2.length_scale, rel=0.1)
    assert kernel.amplitude == pytest.approx(exact.k1.k1.constant_value**0.5, rel=0.25)
    assert float(learned["log_noise"].exp()) == pytest.approx(exact.k2.noise_level**0.5, rel=0.05)


@pytest.mark.parametrize("classes", [1, 3])
def test_for_labels_it_is_unsure_far_from_the_data(classes):
    x = torch.linspace(-1, 1, 60)[:, None]
    y = (x[:, 0] > 0).float() if classes == 1 else ((x[:, 0] + 1) * 1.499).long()
    penalty = pw.FunctionKL(GaussianProcess(length_scale=0.5), torch.linspace(-4, 4, 50))
    posterior = pw.fit(
        network(outputs=classes, width=12),
        (x, y),
        loss=pw.losses.Bernoulli() if classes == 1 else None,
        penalty=penalty,
        epochs=200,
        **QUIET,
    )
    assert (posterior.predict(x).labels == y).float().mean() > 0.9
    assert posterior.predict(torch.tensor([[-3.5], [3.5]])).entropy.min() > 0.9 * math.log(
        max(2, classes)
    )


def test_it_adds_to_a_penalty_on_the_weights():
    x = torch.linspace(-1, 1, 20)[:, None]
    process = GaussianProcess(lambda a, b: 1 + a @ b.T, mean=0)  # each weight is N(0, 1)
    penalty = 3 * pw.FunctionKL(process, lambda count: torch.randn(count, 1)) + "2*mu**2/2"
    options = {"loss": pw.losses.Gaussian(1.0), "penalty": penalty, "epochs": 200}
    posterior = pw.fit(nn.Linear(1, 1), (x, 2 * x), **options, **QUIET)
    squares = float(x.square().sum())
    assert float(posterior.mean["weight"]) == pytest.approx(2 * squares / (squares + 5), rel=0.01)
    assert float(posterior.std["weight"]) == pytest.approx((squares + 5) ** -0.5, rel=0.01)


def test_a_resumed_fit_equals_an_unbroken_one(tmp_path):
    options = {"penalty": pw.FunctionKL(GaussianProcess()), "family": "dirac", "epochs": 20}
    options |= {"penalty": options["penalty"] + "abs(mu)/100", **QUIET}
    x = torch.linspace(-1, 1, 20)[:, None]
    whole = pw.fit(network(), (x, x.square()), **options)
    options |= {"checkpoint": tmp_path / "run", "resume": True}
    pw.fit(network(), (x, x.square()), callbacks=lambda state: state.epoch == 18, **options)
    assert torch.equal(
        pw.fit(network(), (x, x.square()), **options).blocks[0].mu, whole.blocks[0].mu
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GaussianProcess("wavy"), "not a kernel"),
        (lambda: GaussianProcess("periodic"), "needs its `period`"),
        (lambda: GaussianProcess(period=2), "kernel='periodic'"),
        (lambda: GaussianProcess(noise=1), "no setting 'noise'"),
        (lambda: GaussianProcess(length_scale=-1), "above 0"),
        (lambda: pw.KL(GaussianProcess()), "FunctionKL"),
        (lambda: pw.FunctionKL(pw.FanIn()), "prior on functions"),
        (lambda: pw.explain(pw.FunctionKL(GaussianProcess()) + "mu**2"), "KL already"),
        (lambda: _fit(family="gaussian"), "Leave `family`"),
        (lambda: _fit(context=torch.zeros(5, 3)), "rows of 1 numbers"),
        (lambda: _fit(context=(3, 1)), "low <= high"),
        (lambda: _fit(GaussianProcess(length_scale=[1, 2])), "has 2 values"),
        (lambda: _fit(GaussianProcess(torch.cdist)), "not positive definite"),
        (lambda: _fit(penalty={"0.*": pw.FunctionKL(GaussianProcess())}), "whole network"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ObjectiveError, match=message):
        make()


def _fit(process=None, context=None, **options):
    penalty = pw.FunctionKL(process or GaussianProcess(), context)
    return pw.fit(network(), waves(8), **{"penalty": penalty, "epochs": 1} | options, **QUIET)
