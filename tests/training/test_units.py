"""A default fit does not depend on the data's units, and answers in them."""

import pickle

import numpy as np
import pytest
import torch
from problems import fit, mlp
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import priorwise as pw
from priorwise.engine.units.statistics import measure

_GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(96, 3, generator=_GENERATOR, dtype=torch.float64)
NOISE = 0.2 * torch.randn(96, 2, generator=_GENERATOR, dtype=torch.float64)
Y = torch.stack([X[:, 0] - X[:, 1].abs(), X[:, 2]], 1) + NOISE
X_SCALE, X_SHIFT = X.new_tensor([1e-3, 50, 2e4]), X.new_tensor([0, -900, 5e4])
Y_SCALE, Y_SHIFT = X.new_tensor([1e-4, 3e3]), X.new_tensor([2e-4, 1e5])
RAW = X * X_SCALE + X_SHIFT, Y * Y_SCALE + Y_SHIFT
SHORT = {"epochs": 15, "family": "gaussian"}


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def around(before=lambda x: x, after=lambda output, x: output):
    return Net(lambda m, x: after(m.inner(before(x)), x), inner=mlp(3, 8, 2)).double()


def steps(x):
    return torch.stack([x, x.roll(1, 0), x.roll(2, 0)], 1)


FOLDED = {
    "linear": lambda: nn.Linear(3, 2),
    "head first": lambda: Net(
        lambda m, x: m.head(m.body(x).tanh()), head=nn.Linear(8, 2), body=nn.Linear(3, 8)
    ),
    "two heads": lambda: Net(
        lambda m, x: torch.cat([m.a(m.body(x[:, 1:]).relu()), m.b(x.flip(1))], 1),
        b=nn.Linear(3, 1),
        a=nn.Linear(8, 1),
        body=nn.Linear(2, 8),
    ),
    "recurrent": lambda: Net(
        lambda m, x: m.head(m.gru(x)[0].mean(1)),
        gru=nn.GRU(3, 4, batch_first=True, bidirectional=True),
        head=nn.Linear(8, 2),
    ),
    "convolution": lambda: Net(
        lambda m, x: m.head(m.conv(x.mT).relu().mean(2)),
        conv=nn.Conv1d(3, 6, 2, groups=3),
        head=nn.Linear(6, 2),
    ),
}
ATTACHED = {
    "residual": lambda: Net(
        lambda m, x: m.head(x + m.block(x)), block=mlp(3, 8, 3), head=nn.Linear(3, 2)
    ),
    "padded convolution": lambda: Net(
        lambda m, x: m.head(m.conv(x.mT).relu().mean(2)),
        conv=nn.Conv1d(3, 6, 3, padding=1),
        head=nn.Linear(6, 2),
    ),
    "last norm": lambda: nn.Sequential(*mlp(3, 8, 2), nn.BatchNorm1d(2)),
}


@pytest.mark.parametrize("name", [*FOLDED, *ATTACHED])
def test_results_do_not_depend_on_the_units(name, tmp_path):
    model = (FOLDED | ATTACHED)[name]().double()
    shaped = steps if "convolution" in name or name == "recurrent" else torch.clone
    other = shaped(X * 7 + 100), Y * 20 - 300
    x, y = shaped(RAW[0]), RAW[1]
    first, second = (fit(model, data, validation=data, **SHORT) for data in (other, (x, y)))
    found, expected = second.predict(x), first.predict(other[0])
    close = {"rtol": 1e-3, "atol": 1e-3}
    assert_close((found.mean - Y_SHIFT) / Y_SCALE, (expected.mean + 300) / 20, **close)
    assert_close(found.std / Y_SCALE, expected.std / 20, **close)
    nats = float((Y_SCALE / 20).log().sum())
    assert_close(found.log_prob(y) + nats, expected.log_prob(other[1]), **close)
    assert second.elbo + 96 * nats == pytest.approx(first.elbo, rel=1e-3)
    assert np.subtract(second.history[-1], first.history[-1])[1:] == pytest.approx(nats, abs=1e-2)

    exported = second.mean_model()
    assert (type(exported) is type(model)) == (name in FOLDED)
    assert_close(exported(x), second.predict(x, mean_weights=True).mean)
    assert_close(second.ensemble_model(4)(x), second.predict(x, 4).outputs)
    second.save(tmp_path / "file")
    assert_close(pw.load(tmp_path / "file", model).predict(x).mean, found.mean)


@pytest.mark.parametrize(
    "options", [{"family": "gaussian"}, {"family": "full"}, {"members": 3}], ids=str
)
def test_moments_are_those_of_the_draws(options):
    posterior = fit(nn.Linear(3, 2).double(), RAW, epochs=30, **options)
    draws = torch.cat([each.flatten(1) for each in posterior.sample(30_000, seed=0).values()], 1)
    mean, sd = (
        torch.cat([*map(torch.flatten, d.values())]) for d in (posterior.mean, posterior.std)
    )
    z = (draws - mean) / sd
    assert z.mean(0).abs().max() < 0.03
    assert_close(z.T.cov(), posterior.covariance() / sd.outer(sd), atol=0.04, rtol=0)


def test_a_linear_models_coefficients_and_noise_are_in_the_users_units():
    x, y = RAW[0], RAW[0] @ X.new_tensor([4e5, -3, 0.01]) + 7e3 + 100 * NOISE[:, 0]
    loss = pw.losses.Gaussian(20.0)
    posterior = fit(nn.Linear(3, 1).double(), (x, y), loss=loss, family="full", epochs=600)
    design = torch.cat([x, torch.ones(96, 1)], 1)
    sds = 20 * torch.linalg.pinv(design).norm(dim=1)
    mean, sd = (
        torch.cat([*map(torch.flatten, d.values())]) for d in (posterior.mean, posterior.std)
    )
    assert ((mean - torch.linalg.pinv(design) @ y) / sds).abs().max() < 0.1
    assert_close(sd, sds, rtol=0.05, atol=0)
    assert posterior.loss == loss
    assert_close(posterior.predict(x).noise_std, torch.full_like(y, 20.0))

    options = {"loss": loss, "family": "full", "epochs": 600}
    half = fit(nn.Linear(3, 1).double(), (x[:48], y[:48]), **options)
    both = fit(half.mean_model(), (x[48:], y[48:]), penalty=pw.KL(half.as_prior()), **options)
    assert_close(both.predict(x, mean_weights=True).mean, design @ mean, atol=1.0, rtol=0)
    assert_close(both.std["bias"], posterior.std["bias"], rtol=0.05, atol=0)


def test_float64_offsets_survive_a_float32_model():
    plain, far = (fit(mlp(3, 8, 2), (X + shift, Y + shift), **SHORT) for shift in (0, 1e9))
    expected = plain.predict(X, mean_weights=True).mean.double()
    far = pickle.loads(pickle.dumps(far))
    assert_close(far.predict(X + 1e9, mean_weights=True).mean - 1e9, expected, atol=1e-3, rtol=0)
    exported = pickle.loads(pickle.dumps(far.mean_model()))
    assert_close(exported(X + 1e9) - 1e9, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("model", "standardised"),
    [
        (around(before=lambda x: (x - X_SHIFT) / X_SCALE), []),
        (around(before=lambda x: torch.cat([x[:, :2], x[:, 2:].sin()], 1)), [0, 1]),
        (around(after=lambda output, x: output * (x[:, 1:2] < 0)), [0, 2]),
        (around(after=lambda output, x: output * x[:, :1]), [1, 2]),
        (nn.Sequential(nn.BatchNorm1d(3), *mlp(3, 8, 2)).double(), []),
    ],
    ids=["own scaling", "time", "mask", "exposure", "norm"],
)
def test_inputs_that_the_model_treats_itself_are_left(model, standardised):
    affine = fit(model, RAW, epochs=0).units.inputs.get(0)
    assert ((affine.scale != 1).nonzero().flatten().tolist() if affine else []) == standardised


def test_outputs_keep_their_meaning():
    def target(after, y=RAW[1], **options):
        return fit(around(after=after), (X, y), epochs=0, **options).units.target

    assert target(lambda output, x: output * Y_SCALE + Y_SHIFT) is None
    assert target(lambda output, x: 2e5 * output.sigmoid()) is None
    assert target(lambda output, x: output, loss=nn.MSELoss(reduction="none")) is None
    assert target(lambda output, x: output, penalty=pw.KL("-theta**2/2")) is None
    for link, attached in ((torch.exp, False), (torch.relu, False), (nn.Softplus(), True)):
        found = target(lambda output, x, link=link: link(output), 1e3 * Y.exp())
        assert not found.shift.any()
        assert (found.scale > 100).all()
        assert found.attached == attached


def test_a_predicted_noise_is_in_the_users_units():
    loss, model = pw.losses.Gaussian("input"), mlp(3, 8, 4).double()
    small, large = (fit(model, (X, Y * size), loss=loss, **SHORT) for size in (0.01, 1e4))
    assert_close(large.predict(X).std / 1e6, small.predict(X).std, rtol=1e-2, atol=0)


def test_trained_weights_are_where_a_fit_starts():
    trained = fit(mlp(3, 8, 2).double(), RAW, epochs=150, family="gaussian").mean_model()
    assert_close(fit(trained, RAW, epochs=0).mean_model()(RAW[0]), trained(RAW[0]))


def test_loaders_and_weights_measure_the_same_rows():
    counts = torch.arange(96) % 3
    repeated = [each.repeat_interleave(counts, 0) for each in RAW]
    weighted = fit(mlp(3, 8, 2), RAW, sample_weight=counts, epochs=0).units
    loaded = fit(mlp(3, 8, 2), DataLoader([*zip(*repeated, strict=True)], 20), epochs=0).units
    for first, second in zip(weighted.affines, loaded.affines, strict=True):
        assert_close((first.shift, first.scale), (second.shift, second.scale))


def test_odd_columns_get_sensible_units():
    rare, wild = (torch.arange(96) < 2).double(), X[:, 0].index_fill(0, torch.tensor(5), 1e9)
    columns = torch.stack([X[:, 0], wild, 7 * rare, torch.full_like(rare, -4)], 1)
    found = measure([columns], [None], (4,), torch.float32)
    assert found.scale[0] == pytest.approx(X[:, 0].std(correction=0))
    assert found.scale[1:].tolist() == pytest.approx([1, 7, 4], rel=0.3)


def test_callbacks_sweeps_and_compression_answer_in_the_users_units():
    def error(outputs):
        return float(((outputs.detach() - RAW[1]) / Y_SCALE).square().mean().sqrt())

    model, states, options = mlp(3, 16, 2).double(), [], {"epochs": 150, "family": "gaussian"}
    posterior = fit(model, RAW, callbacks=states.append, **options)
    assert error(states[-1].posterior.predict(RAW[0]).mean) < 0.4
    swept = pw.sweep(model, RAW, [0.1, 0.3], validation=RAW, progress=False, **options)
    assert error(swept.best.predict(RAW[0]).mean) < 0.4
    pruned, report = posterior.prune(0.5, RAW, epochs=60, progress=False)
    assert type(pruned) is nn.Sequential
    assert report.kept == pytest.approx(0.5, abs=0.02)
    assert error(pruned(RAW[0])) < 0.45
    assert error(posterior.quantize(6, RAW, epochs=20, progress=False).model(RAW[0])) < 0.45


def test_class_names_do_not_choose_the_prior():
    class NormedLinear(nn.Linear):
        pass

    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset, self.g = nn.Parameter(torch.zeros(8)), nn.Parameter(torch.ones(8))

        def forward(self, x):
            return self.g * x / x.square().mean(-1, keepdim=True).sqrt() + self.offset

    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(8, 2))

        def forward(self, x):
            return x @ self.weight

    posterior = fit(nn.Sequential(NormedLinear(3, 8), Plain(), Dense()), (X, Y), epochs=0)
    priors = {s.name: (s.centre, s.spread) for q in posterior.blocks for s in q.sites}
    assert priors["0.weight"] == pytest.approx((0, 3**-0.5))
    assert (priors["1.g"], priors["1.offset"]) == ((1, 0.5), (0, 1))
    assert priors["2.weight"] == pytest.approx((0, 8**-0.5))


def test_the_last_layer_is_found_without_data():
    wrapped = pw.Variational(FOLDED["head first"](), rows=96, random="last")
    spreads = {name: bool(sd.any()) for name, sd in wrapped.posterior().std.items()}
    assert {name for name, spread in spreads.items() if spread} == {"head.weight", "head.bias"}


def test_a_deep_network_trains():
    posterior = fit(mlp(3, *[16] * 12, 2), (X, Y), epochs=500, family="gaussian")
    assert posterior.evaluate((X, Y))["rmse"] < 0.5 * Y.std()


def test_a_collapsed_fit_recovers(monkeypatch):
    monkeypatch.setattr("priorwise.engine.objective._LEAST_FACTOR", 1.0)
    y = (X[:, 0] * X[:, 1] * 3).tanh()
    x, model = X[:, :2], mlp(2, 32, 32, 32, 1)
    collapsed = fit(model, (x, y), epochs=600, family="gaussian", factor=1)
    assert "no better than a constant" in collapsed.summary()
    recovered = fit(model, (x, y), epochs=600, family="gaussian")
    assert recovered.factor < 1
    assert recovered.evaluate((x, y))["rmse"] < 0.5 * y.std()
    assert "constant" not in recovered.summary()


@pytest.mark.parametrize("y", [NOISE[:, 0], (NOISE[:, 1] > 0.1).long()], ids=["real", "labels"])
def test_the_summary_says_when_nothing_was_learned(y):
    model = nn.Linear(3, 1 if y.is_floating_point() else 2)
    assert "no better than a constant" in fit(model, (X, y), epochs=200).summary()
    informative = X + 20 * NOISE[:, [0, 1, 0]]
    assert "constant" not in fit(model, (informative, y), epochs=200).summary()


def test_a_given_fan_in_prior_reaches_large_targets():
    x = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    y = 5e4 * x[:, 0] + 3e5
    posterior = fit(mlp(2, 8, 1), (x, y), penalty=pw.KL(pw.FanIn(2.0)), epochs=200)
    assert posterior.evaluate((x, y))["rmse"] < 1e4
