"""The draw, the penalty and their slopes, against autograd, closed forms and known posteriors."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import LinearProblem, blobs, flat, mlp
from scipy import stats
from torch import nn
from torch.distributions import LogNormal, Normal, StudentT, kl_divergence
from torch.nn.functional import cross_entropy

import priorwise as pw
from priorwise.errors import ModelError, ObjectiveError
from priorwise.kernels import jit


class Weights(nn.Module):
    """Returns its own weights."""

    def __init__(self, *sizes):
        super().__init__()
        self.values = nn.ParameterList(torch.rand(size).double() + 0.5 for size in sizes)

    def forward(self):
        return torch.cat([*self.values])


@pytest.fixture(params=["jit", "tensors"])
def backend(request, monkeypatch):
    if request.param == "tensors":
        monkeypatch.setattr(jit, "JitListKernel", jit.TorchListKernel)


def moving(bnn):
    return [p for p in bnn.parameters() if p.requires_grad]


def train(bnn, mean_loss, rows, steps=600, lr=0.1, **options):
    optimiser = torch.optim.AdamW(bnn.parameters(), lr, betas=(0.9, 0.99), fused=True, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: (1 - step / steps) ** 2)
    for _ in range(steps):
        optimiser.zero_grad()
        (mean_loss() + bnn.penalty() / rows).backward()
        optimiser.step()
        schedule.step()


def squared_error(bnn, problem):
    return lambda: ((bnn(problem.x)[:, 0] - problem.y) / problem.noise).square().mean() / 2


def test_adamw_with_its_default_decay_recovers_the_conjugate_posterior():
    problem = LinearProblem()
    bnn = pw.Variational(problem.model, penalty=pw.KL(Normal(0.0, problem.prior_sd)))
    train(bnn, squared_error(bnn, problem), problem.rows, steps=1_200)
    posterior = bnn.posterior(pw.losses.Gaussian(noise=problem.noise))
    assert problem.mean_error(posterior) < 0.3
    assert problem.sd_error(posterior) < 0.2


def test_a_full_covariance_recovers_the_correlations():
    problem = LinearProblem(inputs=2, correlation=0.8)
    bnn = pw.Variational(problem.model, penalty=pw.KL(Normal(0.0, 2.0)), family="full")
    train(bnn, squared_error(bnn, problem), problem.rows, weight_decay=0)
    error = bnn.posterior().covariance().double() - problem.covariance
    assert error.abs().max() < 0.3 * problem.covariance.max()


OBJECTIVES = {
    "default": {},
    "laplace family": {"family": "laplace", "penalty": pw.KL("-theta**4")},
    "fixed scale": {"family": pw.families.Gaussian(sigma=0.1), "penalty": "mu**2/2"},
    "point": {"family": "dirac", "penalty": "abs(mu)**3"},
    "log-normal": {"family": "lognormal"},
    "gamma": {"family": "gamma"},
    "renyi": {"penalty": pw.Renyi(Normal(0.0, 1.0), alpha=2)},
    "function": {"penalty": pw.Penalty(lambda mu, sigma: mu**2 + sigma - sigma.log())},
    "low rank": {"family": pw.families.LowRank(2)},
    "by name": {"penalty": {"*.0": pw.KL("-abs(theta)")}, "family": {"*.1": "full"}},
    "subset": {"random": "values.0"},
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_gradients_match_finite_differences(name, backend):
    bnn = pw.Variational(Weights(19, 3), **OBJECTIVES[name])

    def objective():
        torch.manual_seed(1)
        return bnn().sin().sum() + 0.3 * bnn.penalty()

    error = 5e-3 if name == "gamma" else 1e-5  # the slope of a gamma draw is approximate
    objective().backward()
    for parameter in moving(bnn):
        direction, before = torch.randn_like(parameter), parameter.detach().clone()
        ends = []
        for step in (1e-6, -1e-6):
            parameter.data = before + step * direction
            ends.append(objective().item())
        parameter.data = before
        expected = (ends[0] - ends[1]) / 2e-6
        assert float((parameter.grad * direction).sum()) == pytest.approx(expected, rel=error)


@pytest.mark.parametrize("name", [name for name in OBJECTIVES if name != "gamma"])
def test_second_derivatives_match_finite_differences(name):
    bnn = pw.Variational(Weights(5, 3), **OBJECTIVES[name])
    parameters = moving(bnn)
    start = nn.utils.parameters_to_vector(parameters).detach()
    direction = torch.randn_like(start)

    def slopes(step, create_graph=False):
        nn.utils.vector_to_parameters(start + step * direction, parameters)
        torch.manual_seed(1)
        objective = bnn().sin().sum() + 0.3 * bnn.penalty()
        found = torch.autograd.grad(objective, parameters, create_graph=create_graph)
        return torch.cat([slope.flatten() for slope in found])

    expected = (slopes(1e-6) - slopes(-1e-6)) / 2e-6
    found = torch.autograd.grad(slopes(0, create_graph=True) @ direction, parameters)
    found = torch.cat([product.flatten() for product in found])
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 140), min_size=1, max_size=4), st.booleans())
def test_the_penalty_is_the_kl_for_any_sizes_with_or_without_a_pass(sizes, after_a_pass):
    bnn = pw.Variational(Weights(*sizes), penalty=pw.KL(Normal(0.3, 2.0)), factor=0.5)
    for parameter in bnn.parameters():
        parameter.data += torch.randn_like(parameter)
    if after_a_pass:
        bnn()
    posterior = bnn.posterior()
    q = Normal(flat(posterior.mean), flat(posterior.std))
    expected = 0.5 * float(kl_divergence(q, Normal(0.3, 2.0)).sum())
    assert bnn.penalty().item() == pytest.approx(expected, rel=1e-6)
    with torch.no_grad():
        assert float(bnn.penalty()) == pytest.approx(expected, rel=1e-6)


def test_a_prior_with_no_closed_form_is_estimated_without_bias(backend):
    penalty = pw.KL(StudentT(3.0, 0.0, 0.5))
    model = Weights(20_000).float()
    nn.init.constant_(model.values[0], 0.4)
    bnn = pw.Variational(model, penalty=penalty, init_sigma=0.3)
    estimate = bnn.penalty() / 20_000
    estimate.backward()
    mu = torch.tensor(0.4, requires_grad=True)
    (exact := penalty(mu, 0.3)).backward()
    assert estimate.item() == pytest.approx(exact.item(), abs=0.02)
    assert float(bnn.model.values[0].grad.sum()) == pytest.approx(float(mu.grad), rel=0.03)


def test_students_normaliser_is_right_and_stays_on_the_fused_pass(monkeypatch):
    monkeypatch.delattr(jit, "TorchListKernel")
    model, df = Weights(3, 3), torch.tensor([2.0, 5.0, 30.0], dtype=torch.float64)
    bnn = pw.Variational(model, family="dirac", penalty=pw.KL(StudentT(df, 0.0, 0.5)))
    expected = -stats.t.logpdf(bnn().detach().view(2, 3), df, scale=0.5).sum()
    assert bnn.penalty().item() == pytest.approx(expected)


def test_noise_is_standard_and_independent_across_tensors_and_calls(backend):
    bnn = pw.Variational(Weights(4_001, 4_001), init_sigma=0.5)
    mean = flat(bnn.posterior().mean)
    with torch.no_grad():
        noise = torch.cat([(bnn() - mean) / 0.5 for _ in range(2)]).view(4, -1)
    assert stats.kstest(noise.flatten(), "norm").pvalue > 1e-3
    assert (noise.corrcoef() - torch.eye(4)).abs().max() < 0.06


@pytest.mark.parametrize("family", ["gaussian", "laplace"])
def test_noise_is_independent_across_neighbouring_weights(family):
    bnn = pw.Variational(Weights(140), family=family, init_sigma=0.5)
    with torch.no_grad():
        draws = torch.stack([bnn() for _ in range(2_000)]) - bnn.model.values[0]
    for each in (draws, draws.abs()):
        assert (each.T.corrcoef() - torch.eye(140)).abs().max() < 0.11
    assert stats.kstest(draws[:, 20] / 0.5, "laplace" if family == "laplace" else "norm")[1] > 1e-3


def test_threads_do_not_change_the_result():
    bnn, before, results = pw.Variational(Weights(30_001, 5)), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            torch.manual_seed(0)
            results.append(torch.cat([bnn(), bnn.penalty()[None]]))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results)


def test_the_penalty_follows_a_step_or_a_change_by_hand():
    bnn = pw.Variational(Weights(5), family="dirac", penalty="mu**2")
    optimiser = torch.optim.Adam(bnn.parameters(), 0.1, fused=True)
    bnn().sum().backward()
    optimiser.step()
    assert bnn.penalty().item() == pytest.approx(bnn.model.values[0].square().sum().item())
    bnn()
    nn.init.ones_(bnn.model.values[0])
    assert bnn.penalty().item() == 5


def test_the_penalty_follows_a_step_that_no_pass_led_to():
    bnn = pw.Variational(Weights(5), family="dirac", penalty="mu**2")
    early = bnn.penalty()
    bnn()
    early.backward()
    torch.optim.Adam(bnn.parameters(), 0.1, fused=True).step()
    assert bnn.penalty().item() == pytest.approx(bnn.model.values[0].square().sum().item())


@pytest.mark.parametrize("factor", [0.25, 3.0])
def test_each_penalty_has_the_present_factor_and_is_the_callers_to_change(factor, backend):
    bnn = pw.Variational(Weights(5), family="dirac", penalty="mu**2", factor=0.25)
    mu, drawn = bnn.model.values[0], bnn()
    bnn.factor = factor
    first = bnn.penalty()
    first /= 10
    (total := drawn.sum() + first + bnn.penalty()).backward()
    torch.testing.assert_close(total, mu.sum() + 1.1 * factor * mu.square().sum())
    torch.testing.assert_close(mu.grad, 1 + 2.2 * factor * mu)


def test_scales_stay_in_their_bounds_and_can_come_back():
    family = pw.families.Gaussian(max_sigma=0.2)
    bnn = pw.Variational(Weights(40), penalty=pw.KL(Normal(0.0, 5.0)), family=family)
    train(bnn, lambda: 0, 1, steps=150, lr=0.5)
    assert flat(bnn.posterior().std).tolist() == pytest.approx([0.2] * 40)
    train(bnn, lambda: 1e4 * bnn().square().sum(), 1, steps=10)
    assert flat(bnn.posterior().std).median() < 0.18


def test_a_step_to_an_infinite_penalty_is_shortened():
    penalty = pw.Renyi(Normal(0.0, 0.1), alpha=3)
    bnn = pw.Variational(Weights(3), penalty=penalty, family=pw.families.LowRank(1))
    train(bnn, lambda: 0, 1, steps=12, lr=3.0)
    assert bnn.penalty().isfinite()


def test_a_positive_parameter_stays_positive_and_has_its_mean():
    model = pw.Model(lambda x, rate: rate * x, rate=pw.Positive(2.0))
    bnn = pw.Variational(model, penalty=pw.KL(LogNormal(0.0, 1.0)), init_sigma=1.0)
    assert all(bnn(torch.ones(1)) > 0 for _ in range(20))
    with bnn.mean_weights():
        assert bnn(torch.ones(1)).item() == pytest.approx(2 * math.exp(0.5))


def test_a_group_penalty_has_slopes_at_zero():
    model = nn.Linear(3, 2)
    nn.init.zeros_(model.weight)
    bnn = pw.Variational(model, family="dirac", penalty=pw.Grouped("norm(mu)", "rows"))
    bnn.penalty().backward()
    assert not bnn.model.weight.grad.any()
    assert torch.equal(bnn.model.bias.grad, model.bias.sign())


def test_a_pretrained_model_keeps_its_behaviour_and_its_scales_learn_at_a_small_rate():
    model, (x, y) = mlp(4, 32, 32, 3), blobs()
    assert pw.Variational(model, pretrained=True).factor < 1
    bnn = pw.Variational(model, pretrained=True, factor=1.0)
    assert (bnn(x).argmax(1) == model(x).argmax(1)).float().mean() > 0.95
    start = bnn.posterior()
    train(bnn, lambda: cross_entropy(bnn(x), y), len(x), steps=300, lr=2e-5)
    # Steps of that size in log(sigma) itself could not pass 1.002.
    assert (flat(bnn.posterior().std) / flat(start.std)).median() > 1.05


def test_sgd_with_momentum_fine_tunes_at_an_ordinary_rate():
    model, (x, y) = mlp(4, 512, 3), blobs()
    bnn = pw.Variational(model, pretrained=True, rows=len(x))
    optimiser = torch.optim.SGD(bnn.parameters(), 0.01, momentum=0.9)
    for _ in range(100):
        optimiser.zero_grad()
        (cross_entropy(bnn(x), y) + bnn.penalty() / len(x)).backward()
        optimiser.step()
    assert cross_entropy(bnn(x), y) < cross_entropy(model(x), y)


def test_weight_decay_does_not_widen_the_scales():
    bnn = pw.Variational(mlp(4, 8, 3))
    before = flat(bnn.posterior().std)
    for parameter in bnn.parameters():
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.AdamW(bnn.parameters(), lr=0.1, weight_decay=1.0).step()
    assert torch.equal(flat(bnn.posterior().std), before)


def test_parameter_groups_hold_each_trainable_parameter_once():
    bnn = pw.Variational(mlp(4, 100, 3), family={"2.bias": "low-rank"})
    groups = bnn.parameter_groups()
    assert sorted(id(p) for g in groups for p in g["params"]) == sorted(map(id, moving(bnn)))
    assert len(groups[0]["params"]) == 4


def test_the_factor_is_tempered_only_with_the_default_penalty_and_known_rows():
    model, data = mlp(4, 50, 3), blobs()
    assert pw.Variational(model).factor == 1
    assert pw.Variational(model, rows=96, penalty=pw.KL(pw.FanIn())).factor == 1
    assert 0 < pw.Variational(model, rows=len(data[0])).factor < 0.1


def test_pretrained_points_get_the_factor_that_fit_gives_them():
    model, x = mlp(4, 50, 50, 1), blobs()[0]
    options = {"family": "dirac", "pretrained": True}
    fitted = pw.fit(model, (x, x[:, :1]), epochs=1, progress=False, **options)
    assert pw.Variational(model, rows=len(x), **options).factor == fitted.factor < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": pw.Particles(3)}, "pw.fit"),
        ({"penalty": "mu**2/2"}, "no finite optimum"),
        ({"penalty": {"wieght": "mu**2"}}, "matches no"),
        ({"factor": -1}, "0 or more"),
        ({"factor": 0}, "nothing stops sigma"),
        ({"rows": 0}, "rows"),
    ],
)
def test_meaningless_choices_are_refused(options, message):
    with pytest.raises(ObjectiveError, match=message):
        pw.Variational(nn.Linear(2, 2), **options)


@pytest.mark.parametrize("factor", [-1, math.nan, "auto"])
def test_a_meaningless_factor_is_refused_later_too(factor):
    with pytest.raises(ObjectiveError, match="factor must be"):
        pw.Variational(nn.Linear(2, 2)).factor = factor


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_models_that_a_draw_cannot_reach_are_refused():
    with pytest.raises(ModelError, match="TorchScript"):
        pw.Variational(torch.jit.script(nn.Linear(2, 2)))
    with pytest.raises(ModelError, match="already"):
        pw.Variational(pw.Variational(nn.Linear(2, 2)))
