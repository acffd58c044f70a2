"""The fused step against plain autograd, and its members against each other."""

import copy
import dataclasses
import shutil

import pytest
import torch
from problems import blobs, job_of, mlp
from torch import nn
from torch.distributions import Laplace, LogNormal, Normal

import priorwise as pw
from priorwise.engine.step import Step
from priorwise.engine.update import AutogradState, CorrelatedState, FusedState
from priorwise.kernels import JitKernel
from priorwise.kernels.jit import compile_kernel
from priorwise.models.runners import StackedDenseRunner
from priorwise.objective.families import as_family, correlated

PRIOR = Normal(0.1, 0.7)
PENALTIES = {
    "fan-in": lambda: None,
    "quartic and cosine": lambda: pw.KL("-theta**4 + cos(3*theta)"),
    "laplace": lambda: pw.KL(Laplace(0.0, 0.3)),
    "formula": lambda: "log(cosh(mu)) + sigma**1.5 + where(mu > 0, sqrt(mu), 0) - log(sigma)",
    "by name": lambda: {"*.bias": pw.KL(PRIOR), "0": 2 * pw.KL("-theta**2")},
    "by weight": lambda: {"2.weight": pw.KL(Normal(torch.randn(3, 5), torch.rand(5) + 0.2))},
    "reverse KL": lambda: pw.ReverseKL(PRIOR),
    "Jeffreys": lambda: pw.Jeffreys(pw.FanIn()),
    "Renyi": lambda: pw.Renyi(PRIOR, 2),
    "Alpha": lambda: pw.Alpha(PRIOR, 0.5),
    "Beta": lambda: pw.Beta(PRIOR, 1.5),
    "Gamma": lambda: pw.Gamma(PRIOR, 1.5),
    "Fisher": lambda: pw.Fisher(PRIOR),
    "Wasserstein": lambda: pw.Wasserstein(PRIOR),
    "KL and MMD": lambda: 0.5 * pw.KL(PRIOR) + pw.MMD(PRIOR),
    "sum": lambda: 0.5 * pw.KL(PRIOR) + pw.KL(Normal(0.0, 2.0)) + "abs(mu)",
}
FAMILIES = [
    "laplace",
    "logistic",
    "uniform",
    "gumbel",
    "student-t",
    pw.families.Gaussian(sigma=0.1),
]


def job_for(model, dtype=torch.float64, **choices):
    torch.manual_seed(0)
    return job_of(model.to(dtype), blobs(32), epochs=40, **choices)


def step_for(job, factors, backend=None):
    objectives = [dataclasses.replace(job.objective, factor=factor) for factor in factors]
    return Step(dataclasses.replace(job, objectives=objectives), backend)


def blocks_of(step, member):
    return [q.member(member) for q in step.blocks()]


def give_same_noise(fused, reference):
    for source, target in zip(fused.states, reference.states, strict=True):
        assert isinstance(source, FusedState)
        draws = source.buffers.weights.shape[1]
        zeros = torch.zeros_like(source.tensors["location"])
        noise = torch.stack([source.tensors.get(f"noise {k}", zeros) for k in range(draws)], 1)
        noise = torch.cat(source.buffers.layout.pieces(noise.flatten(2)), dim=2)
        for member, own in zip(target.members, noise, strict=True):
            member.draw(own)


def assert_same_steps(job, backend, tolerance, factors=(0.3,), steps=6):
    fused, reference = (step_for(job, list(factors), kind) for kind in (backend, "autograd"))
    start = blocks_of(fused, 0)[0].mu
    for _ in range(steps):
        give_same_noise(fused, reference)
        torch.testing.assert_close(
            fused(job.info.batch), reference(job.info.batch), rtol=tolerance, atol=0
        )
    for member in range(len(factors)):
        for own, exact in zip(blocks_of(fused, member), blocks_of(reference, member), strict=True):
            torch.testing.assert_close(own.mu, exact.mu, rtol=tolerance, atol=tolerance)
            torch.testing.assert_close(own.sigma, exact.sigma, rtol=tolerance, atol=0)
    assert (blocks_of(fused, 0)[0].mu - start).abs().max() > 0.01
    return fused


@pytest.mark.parametrize("backend", ["jit", "tensors"])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_penalties_match_autograd(penalty, backend):
    job = job_for(mlp(4, 5, 3), penalty=PENALTIES[penalty]())
    fused = assert_same_steps(job, backend, 1e-8)
    assert all(isinstance(group.kernel, JitKernel) == (backend == "jit") for group in fused.states)


@pytest.mark.parametrize("penalty", PENALTIES)
def test_float32_polynomials_match_autograd(penalty):
    job = job_for(mlp(4, 5, 3), torch.float32, penalty=PENALTIES[penalty]())
    assert_same_steps(job, "jit", 2e-4)


@pytest.mark.parametrize("draws", [1, 2])
@pytest.mark.parametrize("family", [*FAMILIES, "dirac"], ids=str)
def test_families_match_autograd(family, draws):
    assert_same_steps(job_for(mlp(4, 5, 3), family=family, draws=draws), "jit", 1e-8)


@pytest.mark.parametrize("family", ["lognormal", "dirac"])
def test_positive_parameters_match_autograd(family):
    model = pw.Model(lambda x, w: x @ w, w=pw.Positive(torch.rand(4, 3) + 0.5))
    job = job_for(model, family=family, penalty=pw.KL(LogNormal(0.0, 0.5)), draws=2)
    assert_same_steps(job, "jit", 1e-8)


@pytest.mark.parametrize(("draws", "antithetic"), [(1, True), (3, True), (4, True), (4, False)])
def test_members_and_draws_match_autograd(draws, antithetic):
    job = job_for(mlp(4, 5, 3), draws=draws, antithetic=antithetic)
    fused = assert_same_steps(job, "jit", 1e-8, factors=(0.01, 1.0, 30.0))
    assert isinstance(fused.runner, StackedDenseRunner)


def correlated_steps(job, backend, factors):
    """Both states take their noise from torch's generator."""
    torch.manual_seed(1)
    step = step_for(job, factors, backend)
    for _ in range(8):
        step(job.info.batch)
    return step


def assert_same_correlated_steps(job, factors=(0.3,), tolerance=1e-8):
    own, exact = (correlated_steps(job, kind, factors).states[0] for kind in ("jit", "autograd"))
    assert (type(own), type(exact)) == (CorrelatedState, AutogradState)
    torch.testing.assert_close(own.parameters(), exact.parameters(), rtol=0, atol=tolerance)
    # Adam's steps would hide a gradient that is off by a constant factor.
    torch.testing.assert_close(own.state(), exact.state(), rtol=100 * tolerance, atol=tolerance)


@pytest.mark.parametrize("family", ["full", "low-rank"])
@pytest.mark.parametrize(
    "penalty",
    [
        None,
        pw.KL(Laplace(0.0, 0.3)),
        0.5 * pw.KL(PRIOR) + pw.KL(Normal(0.0, 2.0)) + "abs(mu) + sigma",
        {"0": 2 * pw.KL(PRIOR), "2": 2 * pw.KL(Normal(0.0, 3.0))},
    ],
    ids=["fan-in", "laplace", "sum", "by name"],
)
def test_correlated_gradients_match_autograd(family, penalty):
    assert_same_correlated_steps(job_for(mlp(4, 5, 3), family=family, penalty=penalty))


@pytest.mark.parametrize("family", ["full", pw.families.LowRank(2, max_sigma=0.01)], ids=str)
@pytest.mark.parametrize(("draws", "antithetic"), [(3, True), (2, False)])
def test_correlated_members_and_draws_match_autograd(family, draws, antithetic):
    job = job_for(mlp(4, 5, 3), family=family, draws=draws, antithetic=antithetic)
    assert_same_correlated_steps(job, factors=(0.01, 30.0))


def test_a_full_covariance_is_the_same_in_bands(monkeypatch):
    job = job_for(mlp(4, 5, 3), family="full")
    whole = correlated_steps(job, "jit", [0.3]).states[0]
    monkeypatch.setattr(correlated, "_FEWEST_ROWS_IN_BAND", 1)
    for backend in ("jit", "autograd"):
        in_bands = correlated_steps(job, backend, [0.3]).states[0]
        torch.testing.assert_close(in_bands.parameters(), whole.parameters())


class Shrunk(pw.families.LowRank):
    def draw(self, q, noise):
        return super().draw(q, noise / 2)


class Doubled(pw.KL):
    def value(self, q):
        return 2 * super().value(q)


@pytest.mark.parametrize(
    "choices",
    [
        {"family": Shrunk()},
        {"penalty": Doubled(PRIOR)},
        {"penalty": pw.KL(PRIOR) + pw.Wasserstein(PRIOR)},
        {"penalty": pw.KL("-log(1 + theta**2)")},
        {"penalty": {"0": pw.KL(PRIOR), "2": pw.KL(Laplace(0.0, 0.3))}},
    ],
    ids=["own family", "own penalty", "joint divergence", "no closed form", "two formulas"],
)
def test_other_correlated_objectives_are_left_to_autograd(choices):
    job = job_for(mlp(4, 5, 3), **{"family": "low-rank"} | choices)
    assert type(Step(job).states[0]) is AutogradState


def test_the_reference_descends_the_objective_as_written():
    """Adam's first step has the sign of the gradient, which is taken here from scratch."""
    model = mlp(4, 5, 3).double()
    job = job_for(model, penalty=pw.KL(PRIOR))
    step = step_for(job, [7.0], "autograd")
    (q,), noise = blocks_of(step, 0), torch.randn(1, 43, dtype=torch.float64)
    step.states[0].members[0].draw(noise)
    mu, sigma = q.mu.requires_grad_(), q.sigma.requires_grad_()
    output = torch.func.functional_call(model, q.split(mu + sigma * noise[0]), job.info.batch.args)
    objective = nn.functional.cross_entropy(output, job.info.batch.target, reduction="sum")
    (objective + 7 * torch.distributions.kl_divergence(Normal(mu, sigma), PRIOR).sum()).backward()
    step(job.info.batch)
    (moved,) = blocks_of(step, 0)
    assert torch.equal((moved.mu - mu).sign(), -mu.grad.sign())
    assert torch.equal((moved.sigma - sigma).sign(), -sigma.grad.sign())


def test_a_member_trains_as_it_would_alone():
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    job = job_for(model, family="dirac")
    together, alone = step_for(job, [0.1, 5.0, 50.0]), step_for(job, [5.0])
    for _ in range(5):
        together(job.info.batch), alone(job.info.batch)
    assert len(together.runner.replicas()) == 3
    torch.testing.assert_close(blocks_of(together, 1)[0].mu, blocks_of(alone, 0)[0].mu)
    torch.testing.assert_close(
        together.runner.replica(1)[1].running_mean, alone.runner.replica(0)[1].running_mean
    )


def test_the_compiled_pass_matches_autograd():
    job = job_for(mlp(4, 5, 3), torch.float32)
    compiler = shutil.which("g++") or shutil.which("clang++")
    assert assert_same_steps(job, "compiled", 2e-4).states[0].kernel.compiled or not compiler


def test_training_goes_on_when_compiling_fails(monkeypatch):
    def no_compiler(kernel):
        raise RuntimeError("no working C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda *arguments, **options: no_compiler)
    fused = assert_same_steps(job_for(mlp(4, 5, 3)), "compiled", 1e-8)
    assert not fused.states[0].kernel.compiled


def test_a_function_that_the_jit_lacks_still_trains():
    job = job_for(mlp(4, 5, 3), penalty="loggamma(2 + mu**2 + sigma) - log(sigma)")
    assert not isinstance(assert_same_steps(job, "jit", 1e-8).states[0].kernel, JitKernel)


def test_a_step_calls_the_model_once_and_compiles_nothing_new():
    calls = []
    model = mlp(4, 5, 3)
    model.register_forward_hook(lambda *arguments: calls.append(1))
    Step(job_for(copy.deepcopy(model)))
    compiled = compile_kernel.cache_info().misses
    step = Step(job := job_for(model))
    calls.clear()
    for _ in range(5):
        step(job.info.batch)
    assert (len(calls), compile_kernel.cache_info().misses) == (5, compiled)


def test_names_of_families():
    assert as_family("Student_T(7)") == pw.families.StudentT(df=7)
