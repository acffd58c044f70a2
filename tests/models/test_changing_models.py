"""Models that are hooked, wrapped or noisy, or that change during a fit or after it."""

import copy
import itertools
import pickle
import random
import sys
import threading

import model_parts as parts
import numpy as np
import pytest
import torch
from problems import fit, flat, mlp
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import priorwise as pw
from priorwise.errors import ModelError
from priorwise.models.spectral import SpectralNorms

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
DATA = X, X[:, 0] + X[:, 1].abs()
QUICK = {"family": "gaussian", "factor": 1.0, "epochs": 6}
ONE_OR_MANY = pytest.mark.parametrize("members", [None, 3])


class Then(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.head, self.finish = nn.Linear(4, 4), nn.Linear(4, 1), finish

    def forward(self, x):
        return self.head(self.finish(self, self.body(x)))


def around(layer):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), layer(4), nn.Linear(4, 1))


def in_a_loop(model):
    model.register_forward_hook(lambda *_: None)
    return model


# Changes during a fit.


@ONE_OR_MANY
def test_a_global_that_a_callback_changes_is_followed(members, monkeypatch):
    def fitted(model, last):
        monkeypatch.setattr(parts, "SLOPE", 1.0)
        anneal = lambda state: setattr(parts, "SLOPE", last if state.epoch > 1 else 1.0)  # noqa: E731
        return flat(fit(model, DATA, callbacks=anneal, members=members, **QUICK).mean)

    model = around(parts.ReadsAGlobal)
    found, unchanged = fitted(model, -1.0), fitted(model, 1.0)
    assert_close(found, fitted(in_a_loop(model), -1.0), rtol=1e-3, atol=1e-4)
    assert (found - unchanged).abs().max() > 1e-3


@ONE_OR_MANY
def test_so_is_an_attribute_of_the_users_model(members):
    def fitted(model):
        anneal = lambda _: setattr(model[1], "negative_slope", -1.0)  # noqa: E731
        return fit(model, DATA, callbacks=anneal, members=members, validation=DATA, **QUICK)

    found = fitted(around(lambda _: nn.LeakyReLU(1.0)))
    expected = fitted(in_a_loop(around(lambda _: nn.LeakyReLU(1.0))))
    assert_close(flat(found.mean), flat(expected.mean), rtol=1e-3, atol=1e-4)
    assert found.sample_models(1)[0][1].negative_slope == -1.0


def test_a_branch_that_vmap_cannot_take_may_come_late():
    late = []

    def finish(_, hidden):
        return hidden / hidden.abs().max().item() if late else hidden.tanh()

    def fitted(model):
        late.clear()
        return flat(fit(model, DATA, callbacks=lambda _: late.append(1), members=3, **QUICK).mean)

    model = Then(finish)
    assert_close(fitted(model), fitted(in_a_loop(model)), rtol=1e-3, atol=1e-4)


@ONE_OR_MANY
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_global_hook_sees_the_passes(when, members):
    calls, handles = [], []

    def register(_=None):
        calls.clear()
        hook = lambda *_: calls.append(1)  # noqa: E731
        handles.append(nn.modules.module.register_module_forward_hook(hook))

    def count(state):
        if state.epoch == 1 and when == "during":
            register()
        assert state.epoch == 1 or calls
        calls.clear()

    try:
        if when == "before":
            register()
        fit(mlp(4, 4, 1), DATA, callbacks=count, members=members, **QUICK)
    finally:
        handles.pop().remove()


@ONE_OR_MANY
def test_a_hook_can_hold_part_of_a_weight_still(members):
    model, points = mlp(4, 4, 1), {"family": "dirac", "factor": 0, "members": members}
    model[0].weight.register_hook(torch.tril)
    start, end = (fit(model, DATA, epochs=n, **points).mean["0.weight"] for n in (0, 5))
    assert torch.equal(start.triu(1), end.triu(1)) and not torch.equal(start, end)


@pytest.mark.parametrize("kind", [parts.CachesInADict, parts.CachesInANewBuffer])
def test_validation_does_not_score_a_cache_of_other_weights(kind):
    class Uncached(kind):
        def forward(self, x):
            self.training = True
            return super().forward(x)

    found, expected = (fit(around(k), DATA, validation=DATA, **QUICK) for k in (kind, Uncached))
    assert found.history == expected.history


@pytest.mark.parametrize("kind", [parts.CachesInADict, parts.CachesInANewBuffer])
def test_a_cache_that_the_model_came_with_changes_nothing(kind):
    with torch.no_grad():
        (used := around(kind).eval())(X)
    found, expected = (fit(each, (50 * X, DATA[1]), epochs=3) for each in (used, around(kind)))
    assert_close(found.predict(X).outputs, expected.predict(X).outputs)


def test_a_model_may_come_with_the_results_of_its_last_pass():
    model = around(parts.KeepsActivations)
    model(X)
    assert fit(model, DATA, **QUICK).predict(X).model_std.min() > 0


def test_a_lazy_attribute_is_not_read():
    class Lazy(dict):
        def values(self):
            raise ImportError

    model = Then(lambda m, h: h.tanh())
    model.registry = Lazy(a=1)
    assert fit(model, DATA, validation=DATA, members=3, **QUICK).predict(X).model_std.min() > 0


@pytest.mark.parametrize("shape", [(200, 120), (60, 300)])
@pytest.mark.parametrize("rank", [1, 3, 1000])
def test_a_large_matrixs_spectral_norm_is_found(shape, rank):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(*shape)).eval()
    weight = layer.parametrizations.weight.original
    weight.data = torch.randn(shape[1], rank) @ torch.randn(rank, shape[0])
    SpectralNorms(layer, ["parametrizations.weight.original"]).converge()
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=2e-3)


# The model's own noise.

SHARED = np.random.default_rng(0)
SHARED_TORCH = torch.Generator()


def from_a_closure():
    source = random.Random(0)
    return lambda m, h: h + source.random()


NOISES = {
    "dropout": lambda m, h: functional.dropout(h, 0.3),
    "python": lambda m, h: h + random.random(),
    "a coin": lambda m, h: h if random.random() < 0.5 else -h,
    "numpy": lambda m, h: h + np.random.rand(),
    "a global generator": lambda m, h: h + SHARED.random(),
    "a global of torch's": lambda m, h: h + torch.rand((), generator=SHARED_TORCH).item(),
    "a closure": from_a_closure(),
    "an attribute": lambda m, h: h + m.held["numpy"].rand(),
    "an attribute of torch's": lambda m, h: h + torch.randn(4, generator=m.held["torch"]),
}


def noisy(finish, family=None):
    model = Then(finish)
    model.held = {"numpy": np.random.RandomState(0), "torch": torch.Generator()}
    model.body.requires_grad_(False)
    if family:
        return fit(model, DATA, family=family, factor=1.0, epochs=1)
    # With no likelihood, the fit spends no draws on an evidence bound.
    options = QUICK | {"family": pw.families.Gaussian(sigma=1e-9), "epochs": 0}
    return fit(model, DATA, loss=lambda z, y: (z[:, 0] - y) ** 2, **options)


def next_numbers():
    return [
        random.getstate(),
        pickle.dumps((np.random.get_state(), SHARED.bit_generator.state)),
        [each.get_state().tolist() for each in (torch.default_generator, SHARED_TORCH)],
    ]


@pytest.mark.parametrize("name", NOISES)
def test_noise_is_fresh_for_each_draw_and_follows_the_seed(name):
    posterior = noisy(NOISES[name])
    before = next_numbers()
    first, other, again = (posterior.predict(X, 16, seed=seed).outputs for seed in (1, 2, 1))
    at_means = [posterior.predict(X, mean_weights=True).mean for _ in range(2)]
    assert next_numbers() == before
    assert torch.equal(first, again) and torch.equal(*at_means)
    assert first.std(0).max() > 0.01 and (first - other).abs().max() > 0.01


@pytest.mark.parametrize("name", ["dropout", "numpy", "a closure", "an attribute"])
def test_so_it_does_for_a_linearised_network_and_with_gradients(name, monkeypatch):
    monkeypatch.setattr("priorwise.engine.hooks.evidence._MOST_DRAWS", 2)
    posterior = noisy(NOISES[name], "linearised")
    before = next_numbers()
    for x in (X, X.clone().requires_grad_()):
        assert torch.equal(posterior.predict(x, 4).mean, posterior.predict(x, 4).mean)
    assert next_numbers() == before


@pytest.mark.parametrize(
    "name", ["backward pre-hook", "activation hook", "cache in a dict", "cache in a new buffer"]
)
def test_a_linearised_network_has_the_functions_own_derivative(name):
    posterior = fit(around(parts.ODD[name]), DATA, family="linearised", factor=1.0, epochs=2)
    models = posterior.sample_models(128)
    twin = around(parts.ODD[name]).double()  # in training mode, where it caches nothing
    centre = {n: mean.double() for n, mean in posterior.mean.items()}

    @torch.no_grad()
    def along(model, size):
        steps = dict(zip(model.names, model.steps, strict=True))
        twin.load_state_dict({n: mean + size * steps[n].double() for n, mean in centre.items()})
        return twin(X.double())

    expected = torch.stack([along(m, 0) + (along(m, 1e-6) - along(m, 0)) / 1e-6 for m in models])
    assert_close(posterior.predict(X, 128).outputs[:4], expected[:4].float(), atol=1e-3, rtol=1e-3)
    exported = torch.stack([model(X) for model in models[:4]])
    assert_close(exported, expected[:4].float(), atol=1e-3, rtol=1e-3)
    assert_close(posterior.predict(X).model_std, expected.std(0)[:, 0].float(), atol=0, rtol=0.35)


def test_exported_copies_do_not_share_their_noise():
    ensemble = noisy(NOISES["an attribute"]).ensemble_model(8)
    assert ensemble(X).std(0).min() > 1e-3


TURNS = itertools.count()
LARGEST = torch.jit.CompilationUnit("def f(a): return float(a.max())\n").f


@pytest.mark.parametrize(
    "finish",
    [lambda m, h: h + np.random.default_rng().random(), lambda m, h: h + next(TURNS) % 2],
    ids=["a new generator", "an iterator"],
)
def test_a_number_from_nowhere_is_not_reused(finish):
    assert noisy(finish).predict(X, 16).outputs.std(0).max() > 0.01


@torch.no_grad()
def test_nor_is_one_that_torchscript_took_from_the_weights():
    posterior = fit(Then(lambda m, h: h * LARGEST(m.body.bias)), DATA, init_sigma=0.3, **QUICK)
    assert_close(posterior.predict(X, 8).outputs, posterior.ensemble_model(8)(X))


def test_another_threads_numbers_are_not_taken_back():
    asked, answered, drawn = threading.Semaphore(0), threading.Semaphore(0), []
    model = mlp(4, 4, 1)
    posterior = fit(model, DATA, **QUICK)

    def draw():
        while asked.acquire(timeout=0.2):
            drawn.append(random.random())
            answered.release()

    def wait(*_):
        asked.release()
        answered.acquire()

    handle = nn.modules.module.register_module_forward_hook(wait)
    (thread := threading.Thread(target=draw)).start()
    try:
        posterior.predict(X)
    finally:
        handle.remove()
    thread.join()
    assert len({*drawn, *(random.random() for _ in range(20))}) == len(drawn) + 20


def test_the_seed_chooses_among_particles():
    posterior = fit(mlp(4, 4, 1), DATA, family=pw.Particles(6), epochs=2)
    every = posterior.predict(X[:1]).outputs.flatten()
    chosen = torch.stack([posterior.predict(X[:1], 2, seed=s).outputs for s in range(30)])
    indices = (chosen.view(30, 2, 1) - every).abs().argmin(-1)
    assert set(indices.flatten().tolist()) == set(range(6))
    assert (indices[:, 0] != indices[:, 1]).all()
    assert_close(posterior.ensemble_model(2, seed=29)(X[:1]).detach(), chosen[-1])


# Frozen parameters.


def with_a_backbone():
    model = mlp(4, 100, 100, 1)
    model[:3].requires_grad_(False)
    return model, fit(model, DATA, **QUICK)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m[2].weight[3, 5].add_(1e-3),
        lambda m: m[2].weight.data[7].zero_(),
        lambda m: m[2].weight.data[:, 7].zero_(),
        lambda m: m[0].bias.data[1].zero_(),
        lambda m: m[2].weight.copy_(m[2].weight.flip(0)),
    ],
    ids=["one number", "a row through data", "a column through data", "a bias", "reordered"],
)
def test_changed_frozen_weights_are_refused_until_they_are_put_back(change, tmp_path):
    model, posterior = with_a_backbone()
    before, saved = posterior.predict(X).mean, copy.deepcopy(model.state_dict())
    assert posterior.mean_model()[2].weight.data_ptr() == model[2].weight.data_ptr()
    change(model)
    for use in (
        lambda: posterior.predict(X),
        lambda: posterior.evaluate(DATA, mean_weights=True),
        posterior.mean_model,
        posterior.sample_models,
        lambda: posterior.save(tmp_path / "posterior"),
        lambda: pickle.dumps(posterior),
    ):
        with pytest.raises(ModelError, match="frozen parameter"):
            use()
    model.load_state_dict(saved)
    assert torch.equal(posterior.predict(X).mean, before)


# Wrappers.


@pytest.fixture
def one_process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


WRAPPERS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "DDP within": lambda model: nn.Sequential(nn.parallel.DistributedDataParallel(model)),
    "DataParallel": nn.DataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


@ONE_OR_MANY
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_changes_nothing(name, members, one_process_group, tmp_path):
    wrapped = WRAPPERS[name](model := mlp(4, 4, 1))
    found, expected = (fit(each, DATA, members=members, **QUICK) for each in (wrapped, model))
    outputs = expected.predict(X, 6).outputs
    found.save(tmp_path / "posterior")
    loaded = [pw.load(tmp_path / "posterior", m) for m in [wrapped, model][: 1 + (name == "DDP")]]
    for each in (found, *loaded):
        assert_close(each.predict(X, 6).outputs, outputs, rtol=1e-3, atol=1e-4)
    assert_close(found.ensemble_model(6)(X).detach(), outputs, rtol=1e-3, atol=1e-4)
