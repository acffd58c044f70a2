"""What fit promises around the step: seeds, validation, stopping and refusals."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from problems import LinearProblem, blobs, fit, flat, mlp
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise.engine.hooks import reporting
from priorwise.engine.step import Step
from priorwise.errors import DataError, DivergenceError, FormulaError, ObjectiveError


@pytest.mark.parametrize("family", ["gaussian", {"3": "full"}])
def test_a_seed_fixes_the_posterior_and_leaves_the_global_generator(family):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.ReLU(), nn.Linear(8, 3))
    loader = DataLoader(TensorDataset(*blobs()), 16, shuffle=True)
    state = torch.get_rng_state()
    first = fit(model, loader, epochs=3, seed=1, family=family)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(5)
    again, other = (fit(model, loader, epochs=3, seed=seed, family=family) for seed in (1, 2))
    assert torch.equal(flat(first.mean), flat(again.mean))
    assert torch.equal(flat(first.std), flat(again.std))
    assert not torch.equal(flat(first.mean), flat(other.mean))


def test_the_best_validation_epoch_is_kept():
    x, y = blobs()
    held_out = x, torch.where(torch.arange(len(y)) % 4 == 0, (y + 1) % 3, y)
    posterior = fit(mlp(4, 16, 3), (x, y), validation=held_out, epochs=40, batch_size=16)
    best = min(posterior.history, key=lambda epoch: epoch.validation)
    assert posterior.record.best_epoch == best.epoch < 40
    assert posterior.evaluate(held_out)["nll"] == pytest.approx(best.validation, rel=0.1)


def test_the_default_factor():
    assert 0 < fit(mlp(4, 64, 3), blobs(), epochs=0).factor < 0.1
    assert fit(mlp(4, 64, 3), blobs(), epochs=0, penalty=pw.KL(pw.FanIn())).factor == 1
    assert fit(mlp(4, 3), blobs(), epochs=0).factor == 1
    assert fit(mlp(4, 64, 3), blobs(), epochs=0, family="dirac").factor < 0.1
    assert fit(mlp(4, 64, 3), blobs(), epochs=0, family=pw.Particles(2)).factor == 1
    mixed = pw.Model(lambda x, a, b: x @ a + x**2 @ b, a=torch.zeros(4, 3), b=torch.zeros(4, 3))
    assert fit(mixed, blobs(), epochs=0).factor == 1


def test_patterns_choose_penalties():
    strong = {"*": pw.KL(Normal(0.0, 1.0)), "*.bias": pw.KL(Normal(0.5, 1e-3))}
    posterior = fit(mlp(4, 8, 3), blobs(), penalty=strong, epochs=400)
    assert posterior.mean["2.bias"] == pytest.approx([0.5] * 3, abs=5e-3)
    assert posterior.std["2.weight"].min() > 0.01


def test_a_bounded_scale_lets_weight_decay_train():
    family = pw.families.Gaussian(min_sigma=0.05, max_sigma=0.2)
    posterior = LinearProblem().fit(penalty="mu**2/2", family=family, epochs=200)
    assert flat(posterior.std) == pytest.approx([0.05] * 5, rel=1e-4)


def test_a_function_is_a_penalty():
    problem = LinearProblem(prior_sd=0.1)
    posterior = problem.fit(penalty=lambda m, s: 50 * (m**2 + s**2) - s.log(), epochs=400)
    assert problem.mean_error(posterior) < 0.05
    assert problem.sd_error(posterior) < 0.05


def test_a_cusp_at_a_zero_start_does_no_harm():
    model = mlp(4, 3)
    nn.init.zeros_(model[0].bias)
    assert (
        flat(fit(model, blobs(), penalty="sqrt(abs(mu))", family="dirac", epochs=5).mean)
        .isfinite()
        .all()
    )


def at_step(monkeypatch, number, action):
    original = Step.__call__

    def call(step, batch):
        if step.count + 1 == number:
            batch = action(step, batch)
        return original(step, batch)

    monkeypatch.setattr(Step, "__call__", call)
    monkeypatch.setattr(Step, "is_compiled", False)


def press_ctrl_c(step, batch):
    raise KeyboardInterrupt


@pytest.mark.parametrize("validation", [None, blobs(seed=1)])
def test_ctrl_c_keeps_the_best_posterior_so_far(monkeypatch, validation):
    at_step(monkeypatch, 100, press_ctrl_c)
    with pytest.warns(UserWarning, match="Interrupted in epoch 17 of 50"):
        posterior = fit(mlp(4, 16, 3), blobs(), validation=validation, epochs=50, batch_size=16)
    assert posterior.record.ending == "interrupted"
    assert posterior.evaluate(blobs())["accuracy"] > 0.85


def poison_gradient(step, batch):
    group = step.states[0]
    group.buffers.layout.views(group.buffers.gradients)["2.bias"].fill_(torch.inf)
    return batch


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (poison_gradient, r"epoch 17, by step 101: the gradient of '2.bias' was not finite"),
        (lambda step, b: b._replace(args=(b.args[0] / 0,)), "by step 100: the loss was not finite"),
    ],
)
def test_divergence_says_where_and_keeps_the_last_good_state(monkeypatch, action, message):
    at_step(monkeypatch, 100, action)
    with pytest.raises(DivergenceError, match=message) as caught:
        fit(mlp(4, 16, 3), blobs(), epochs=50, batch_size=16)
    assert caught.value.posterior.record.best_epoch == 16
    assert caught.value.posterior.evaluate(blobs())["accuracy"] > 0.85


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_an_eta_on_standard_error(monkeypatch, capsys, terminal):
    monkeypatch.setattr(reporting, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    fit(mlp(4, 3), blobs(), family="gaussian", epochs=2, progress=True)
    shown = capsys.readouterr()
    assert "ETA" in shown.err
    assert "epoch 2/2" in shown.err
    assert not shown.out


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_inputs_need_a_loader_and_train_as_dense_ones(layout, members):
    x, y = blobs()
    sparse = x.to_sparse(layout=layout), y
    loaders = (DataLoader([batch], batch_size=None) for batch in (sparse, (x, y)))
    options = {"penalty": pw.KL(pw.priors.FanIn()), "epochs": 2, "factor": 0.1, "members": members}
    fits = (fit(mlp(4, 8, 3), own, **options) for own in loaders)
    torch.testing.assert_close(*(flat(own.mean).float() for own in fits))
    with pytest.raises(DataError, match="to_dense"):
        fit(mlp(4, 8, 3), sparse)


def test_training_needs_no_compiler():
    script = (
        "import torch, priorwise as pw; torch.manual_seed(0); x = torch.randn(50, 2);"
        "posterior = pw.fit(torch.nn.Linear(2, 1), (x, 3 * x[:, 0] + x[:, 1]**2 / 9), epochs=300);"
        "print(posterior.mean['weight'][0, 0].round())"
    )
    environment = os.environ | {"PATH": "", "CXX": "none", "CC": "none"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.stdout.strip() == b"tensor(3.)", result.stderr


def spoiled(tensor, row, value):
    tensor = tensor.clone()
    tensor[row] = value
    return tensor


X, Y = blobs(300)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((spoiled(X, 7, torch.nan), Y), "x is NaN in row 7"),
        ((spoiled(X, 290, -torch.inf), Y), "x is infinite .* row 290"),
        ((X, spoiled(X[:, :3], 2, torch.nan)), "y is NaN in row 2"),
        (DataLoader(TensorDataset(spoiled(X, 250, torch.nan), Y), 100), "x is NaN in row 250"),
        ((X, Y[:-1]), "x has 300, y has 299"),
        ((X[:, :3], Y), r"x of shape \(\d+, 3\)"),
        ((X, X[:, :2]), "shape"),
        ((X, spoiled(Y, 299, 3)), "label 3 is out of range"),
        ((X, spoiled(Y, 0, -1)), "label -1 is out of range"),
        (DataLoader(TensorDataset(X, spoiled(Y, 299, 7)), 100), "label 7 is out of range"),
        ((X, np.array(["cat"] * 300)), "Encode text"),
        ((X[:0], Y[:0]), "no rows"),
        (X, "no targets"),
        (zip(X, Y, strict=True), "only once"),
        (DataLoader(TensorDataset(X, Y), 999, drop_last=True), "drop_last"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("role", ["data", "validation"])
def test_bad_data_are_refused(data, message, role):
    good = (X, X[:, :3]) if "y is" in message or message == "shape" else (X, Y)
    with pytest.raises(DataError, match=message):
        fit(mlp(4, 8, 3), **{"data": good, role: data}, epochs=1)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"penalty": "mu**2/2"}, r"go to 0.*pw.KL\('-theta\*\*2/2'\)"),
        ({"penalty": "mu**2 + sigma**2"}, "go to 0"),
        ({"penalty": "mu**2 - log(sigma)"}, "go to infinity"),
        ({"penalty": pw.KL("3*cos(2*theta)")}, r"infinity.*cos\(2\*theta\)"),
        ({"penalty": pw.KL("-log(1 + theta**2)/2")}, "go to infinity"),
        ({"penalty": "log(mu) + sigma - log(sigma)"}, "not defined at mu = -"),
        ({"penalty": "mu**2 + sigma", "family": "dirac"}, "formula in sigma"),
        ({"penalty": {"0.wieght": "mu**2"}}, "matches no trainable parameter.*0.weight"),
        ({"penalty": pw.KL(Normal(torch.zeros(5), 1.0))}, "does not fit '0.weight'"),
        ({"penalty": "mu**2 + sigma - log(sigma)", "family": "full"}, "each weight alone"),
        ({"family": pw.families.FullCovariance(max_weights=50)}, "GiB.*LowRank"),
        ({"family": "lognormal"}, "Start it above 0"),
        ({"family": "gausian"}, "'gaussian'"),
        ({"factor": 0}, "family='dirac'"),
        ({"factor": -1}, "factor"),
        ({"factor": float("nan")}, "factor"),
        ({"epochs": 2.5}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"lr": "0.1"}, "lr"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_meaningless_objective_is_refused(choices, message):
    with pytest.raises(ObjectiveError, match=message):
        fit(mlp(4, 8, 3), (X, Y), **choices)


def test_an_unknown_name_is_refused():
    with pytest.raises(FormulaError, match="sigma"):
        fit(mlp(4, 3), (X, Y), penalty="mu**2 - log(sgima)")


@pytest.mark.parametrize(("outputs", "y"), [(1, Y), (1, (Y > 0).float()), (3, Y.float())])
def test_ambiguous_targets_ask_for_a_loss(outputs, y):
    with pytest.raises(ObjectiveError, match="`loss`"):
        fit(mlp(4, outputs), (X, y))


def test_validation_data_that_the_model_cannot_score_are_refused():
    model = pw.Model(lambda x, w: (x / x.norm(dim=1, keepdim=True)) @ w, w=torch.randn(4, 3))
    with pytest.raises(DataError, match="row 5 of the validation"):
        fit(model, (X, Y), validation=(spoiled(X, 5, 0.0), Y))


@pytest.mark.parametrize("widths", [(10, 1), (10, 32, 1)])
def test_the_default_prior_suits_large_targets(widths):
    from sklearn.datasets import load_diabetes

    x, y = load_diabetes(return_X_y=True)
    metrics = fit(mlp(*widths), (x / x.std(0), y), epochs=300).evaluate((x / x.std(0), y))
    assert metrics["rmse"] < 0.72 * y.std()
    assert 0.85 < metrics["coverage"] < 0.95
