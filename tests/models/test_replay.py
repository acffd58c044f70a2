"""A backbone runs once for all draws, and the answers are those of whole passes."""

import random

import numpy as np
import pytest
import torch
from problems import fit, mlp
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import priorwise as pw
from priorwise.data.batches import Batch
from priorwise.models.runners import LoopRunner, TapeRunner, replay

TABLE = torch.linspace(-1, 1, 4)


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.run, self.body, self.head = forward, nn.Linear(4, 4), nn.Linear(4, 4)
        self.body.requires_grad_(False)

    def forward(self, x):
        return self.run(self, x)


def fitted(model, x, **options):
    """The posterior, and a list that grows at each call of the model's first layer."""
    calls = []
    next(model.children()).register_forward_hook(lambda *_: calls.append(None))
    choices = {"family": pw.families.Gaussian(sigma=0.5), "factor": 1.0, "epochs": 0} | options
    # With no likelihood, the fit spends no draws on an evidence bound.
    posterior = fit(model, (x, x.flatten(1)[:, 0]), loss=lambda z, y: (z[:, 0] - y) ** 2, **choices)
    calls.clear()
    return posterior, calls


@torch.no_grad()
def whole_passes(posterior, x, draws):
    return torch.stack([model(x.clone()) for model in posterior.sample_models(draws)])


def adds_in_place(m, x):
    hidden = m.body(x)
    hidden += m.head(hidden.clone())
    return hidden


def overwrites_after_use(m, x):
    hidden = m.body(x)
    first = hidden + m.head.bias
    hidden.mul_(2)
    return first + m.head(hidden)


def writes_through_a_view(m, x):
    hidden = m.body(x)
    earlier = hidden[:, 1:]
    hidden[:, :2] += m.head(x)[:, :2]
    return earlier * hidden[:, :3]


def borrows_a_type(m, x):
    hidden = m.body(x).type_as(m.head.weight)
    return hidden.add_(m.head.bias)


def in_autocast(m, x):
    hidden = m.body(x)
    with torch.autocast("cpu", cache_enabled=False):
        return m.head(hidden).float()


def caches(m, x):
    if not m.training and getattr(m, "square", None) is None:
        m.square = m.head.weight.square()
    return m.body(x) @ (m.head.weight.square() if m.training else m.square)


def branches(m, x):
    y = m.head(m.body(x))
    return y if m.head.bias[0] > 0 else -y.exp()


def selects(m, x):
    y = m.head(m.body(x))
    return y * len(y[y > 0])


def catches(m, x):
    y = m.head(m.body(x))
    try:
        return y * torch.linalg.cholesky(m.head.bias[:1, None])
    except RuntimeError:
        return y


def scripted(m, x):
    return torch.jit.CompilationUnit("def f(a, b): return (a * b).sin()\n").f(
        m.body(x), m.head.bias
    )


def differentiates(m, x):
    with torch.enable_grad():
        x = x.requires_grad_()
        return torch.autograd.grad(m.head(m.body(x)).square().sum(), x, create_graph=True)[0]


ONCE = {
    "plain": lambda m, x: m.head(m.body(x).relu_()),
    "in place": adds_in_place,
    "overwritten": overwrites_after_use,
    "views": writes_through_a_view,
    "type_as": borrows_a_type,
    "on the input": lambda m, x: x.add_(m.head(m.body(x))),
    "parent reads weights": lambda m, x: m.body(x) @ m.head.weight.T,
    "frozen weights after": lambda m, x: functional.linear(m.head(m.body(x)), m.body.weight),
    "several results": lambda m, x: torch.cat(m.head(m.body(x)).sort(1)[0].chunk(2, 1)[::-1], 1),
    "steady check": lambda m, x: (y := m.head(m.body(x))) * float(y.isfinite().all()),
    "branch on data": lambda m, x: m.head(m.body(x)) if x.sum() < 1e9 else x,
    "autocast": in_autocast,
    "cache": caches,
}
OTHERS = {
    "through data": lambda m, x: (h := m.body(x)) + m.head.bias + m.head(h.data.mul_(2)) + h,
    "called twice": lambda m, x: m.body(m.head(m.body(x))),
    "global": lambda m, x: m.head(m.body(x) + TABLE),
    "branch on weights": branches,
    "shape from weights": selects,
    "index from weights": lambda m, x: m.head(x) + m.body(x)[m.head.bias.argmax()],
    "slice from weights": lambda m, x: m.head(x) + m.body(x)[: m.head.bias.argmax() + 1].sum(0),
    "number": lambda m, x: m.head(m.body(x)) * m.head.bias[0].item(),
    "list": lambda m, x: m.head(m.body(x)) * max(m.head.bias.tolist()),
    "numpy": lambda m, x: m.head(m.body(x)) + torch.tensor(m.head.bias.detach().numpy()),
    "caught error": catches,
    "torchscript": scripted,
    "input gradient": differentiates,
    "vmap inside": lambda m, x: torch.vmap(m.head)(m.body(x)),
}


@pytest.fixture(params=["vectorised", "looped"])
def either_way(request, monkeypatch):
    if request.param == "looped":
        monkeypatch.setitem(replay._MOST_VMAP_NUMBERS, True, 0)


@pytest.mark.parametrize("name", ONCE | OTHERS)
def test_draws_are_those_of_whole_passes(name, either_way):
    x = torch.randn(6, 4)
    posterior, calls = fitted(Net((ONCE | OTHERS)[name]), x)
    given = x.clone()
    outputs = posterior.predict(x, 9, batch_size=6).outputs
    assert name in OTHERS or len(calls) == 1
    assert torch.equal(x, given)
    tolerance = 0.03 if name == "autocast" else 1e-4
    assert_close(outputs, whole_passes(posterior, x, 9), rtol=tolerance, atol=tolerance)
    assert_close(posterior.predict(x, 9).outputs, outputs)
    assert outputs.std(0).max() > 0.01


@torch.no_grad()
def test_the_tape_agrees_with_the_reference_runner(either_way):
    model, batch = Net(adds_in_place), Batch((torch.randn(6, 4),), {})
    weights = {"head.weight": torch.randn(5, 4, 4), "head.bias": torch.randn(5, 4)}
    runners = TapeRunner(model, weights), LoopRunner(model, weights)
    for _ in range(2):
        assert_close(*(each.outputs(batch, lambda output, _: output.tanh()) for each in runners))
        weights["head.bias"].normal_()  # they are read in place


@pytest.mark.parametrize(
    "noise",
    [
        lambda h: functional.dropout(h, training=True),
        lambda h: h + random.random(),
        lambda h: h + torch.tensor(np.random.default_rng(next(SEEDS)).random(4, np.float32)),
        lambda h: h + torch.randn(h.shape, generator=torch.Generator().manual_seed(next(SEEDS))),
    ],
    ids=["dropout", "python", "numpy", "generator"],
)
def test_a_backbones_noise_is_fresh_for_each_draw(noise):
    x, tiny = torch.randn(6, 4), pw.families.Gaussian(sigma=1e-9)
    posterior, _ = fitted(Net(lambda m, x: m.head(noise(m.body(x)))), x, family=tiny)
    assert posterior.predict(x, 16).outputs.std(0).max() > 0.01


SEEDS = iter(range(10**6))


@pytest.mark.parametrize("generator", [random.Random, np.random.default_rng], ids=["python", "np"])
def test_so_is_noise_from_a_generator_that_the_model_holds(generator):
    x, model = torch.randn(6, 4), Net(lambda m, x: m.head(x + m.source.random()))
    model.source = generator(0)
    posterior, _ = fitted(model, x, family=pw.families.Gaussian(sigma=1e-9))
    assert posterior.predict(x, 16).outputs.std(0).max() > 0.01


class Caching(Net):
    def train(self, mode=True):
        self.square = None if mode else getattr(self, "square", None)
        return super().train(mode)


def test_a_cache_from_other_weights_does_not_reach_the_draws(tmp_path):
    x, model = torch.randn(6, 4), Caching(caches).eval()
    model(x)
    posterior, _ = fitted(model, x)
    posterior.save(tmp_path / "posterior")
    loaded = pw.load(tmp_path / "posterior", model, loss=posterior.loss)
    expected = torch.stack([each.train()(x) for each in posterior.sample_models(4)])
    for each in posterior, loaded:
        each.predict(x, mean_weights=True)
        assert_close(each.predict(x, 4).outputs, expected)


class Merging(nn.Linear):
    def train(self, mode=True):
        self.weight.data += self.training - mode
        return super().train(mode)


def test_a_layer_that_merges_weights_for_eval_mode_leaves_the_users_alone():
    x, model = torch.randn(6, 4), Net(ONCE["plain"])
    model.body = Merging(4, 4).requires_grad_(False)
    before = model.body.weight.clone()
    fitted(model, x)[0].predict(x)
    assert torch.equal(model.body.weight, before)


def test_a_wrong_width_is_explained_at_any_size():
    posterior, _ = fitted(mlp(128, 128, 3), torch.randn(128, 128))
    with pytest.raises(pw.errors.DataError, match="cannot be multiplied"):
        posterior.predict(torch.randn(128, 130))


def test_a_mask_made_out_of_sight_may_change_at_any_draw():
    step = torch.jit.CompilationUnit("def f(a): return (a > 0.8).float()\n").f
    model = Net(lambda m, x: step(y := m.head(x)) + y)
    for parameter in model.head.parameters():
        nn.init.zeros_(parameter)
    x = torch.zeros(1, 4)
    posterior, _ = fitted(model, x, family=pw.families.Gaussian(sigma=0.35))
    expected = whole_passes(posterior, x, 64)
    assert expected[:2].max() < 0.8 < expected.max()
    assert_close(posterior.predict(x, 64).outputs, expected)


def test_points_and_rounds_and_batches_share_the_backbone():
    x, model = torch.randn(12, 4), mlp(4, 5, 3)
    posterior, calls = fitted(model, x, family={"0": "dirac", "2": "gaussian"})
    posterior.evaluate((x, x[:, 0]), 600, batch_size=4)
    assert len(calls) == 3
    assert_close(posterior.predict(x, 5).outputs, whole_passes(posterior, x, 5))


def test_particles_share_a_frozen_backbone():
    x = torch.randn(6, 4)
    posterior, calls = fitted(Net(ONCE["plain"]), x, family=pw.Particles(5))
    outputs = posterior.predict(x).outputs
    assert len(calls) == 1
    assert_close(outputs, whole_passes(posterior, x, 5))


def convolutional(activation, pool):
    return nn.Sequential(nn.Conv2d(2, 3, 3), activation, pool, nn.Flatten(), nn.LazyLinear(2))


@pytest.mark.parametrize("family", ["gaussian", "gumbel"])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: mlp(128, 128, 3), (128, 128)),
        (lambda: convolutional(nn.Tanh(), nn.MaxPool2d(2)), (40, 2, 91, 92)),
        (lambda: convolutional(nn.ReLU(inplace=True), nn.MaxPool2d(2, 1)), (8, 2, 7, 7)),
        (lambda: convolutional(nn.ReLU(), nn.MaxPool2d(3, padding=1)), (8, 2, 7, 7)),
        (lambda: convolutional(nn.GELU(), nn.MaxPool2d(2, ceil_mode=True)), (8, 2, 7, 7)),
    ],
    ids=["wide", "many images", "overlapping", "padded", "not rising"],
)
def test_shortcuts_change_nothing(build, shape, family, monkeypatch):
    monkeypatch.setitem(replay._MOST_VMAP_NUMBERS, True, 0)
    model, x = build(), torch.randn(shape)
    model(x)
    posterior, calls = fitted(model, x, family=family, init_sigma=0.02)
    outputs = posterior.predict(x, 7).outputs
    assert len(calls) == 1
    assert_close(outputs, whole_passes(posterior, x, 7), rtol=1e-4, atol=1e-4)
