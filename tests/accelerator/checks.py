"""The public paths on a GPU, or else on a stand-in: `pytest tests/accelerator/checks.py`."""

import contextlib
import copy
import functools
import gc
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from accelerator import stand_in
from problems import LinearProblem, blobs, fit, flat, mlp
from torch import distributions as d
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise import losses, plots, tabular
from priorwise._util import devices
from priorwise.engine import graphs
from priorwise.engine.distributed import fsdp
from priorwise.engine.step import Step
from priorwise.posterior.joint import JointModel

if torch.cuda.is_available():
    DEVICE = torch.device("cuda", 0)
else:
    DEVICE = stand_in.install()
    graphs.RECORDERS[DEVICE.type] = stand_in.Recorder
only_on_the_stand_in = pytest.mark.skipif(DEVICE.type == "cuda", reason="looks into the stand-in")

X, LABELS = blobs(24)
Y = X[:, 0] / 2 + X[:, 1].sin() / 4
IMAGES, TOKENS = X.repeat(1, 9).view(-1, 1, 6, 6), X.abs().long() % 5
NORMAL = d.Normal(0.0, 1.0)


@pytest.fixture(autouse=True)
def nothing_is_refused():
    stand_in.refusals.clear()
    yield
    assert not stand_in.refusals


@pytest.fixture
def recordings(monkeypatch):
    """Gains an entry for each graph that is captured."""
    made = []

    class Counting(graphs.RECORDERS[DEVICE.type]):
        def record(self, step):
            made.append(super().record(step))
            return made[-1]

    monkeypatch.setitem(graphs.RECORDERS, DEVICE.type, Counting)
    return made


def trained(model=None, data=(X, Y), outputs=1, device=DEVICE, **options):
    torch.manual_seed(0)
    model = model() if model else mlp(4, 5, outputs)
    return fit(model.to(device), data, **{"epochs": 7, "factor": 1} | options)


def there(*tensors):
    return tuple(tensor.to(DEVICE) for tensor in tensors)


def assert_same(first, second):
    assert_close(first.mean, second.mean, check_device=False)
    assert_close(first.std, second.std, check_device=False)
    assert first.factor == second.factor


def line():
    return nn.Linear(4, 1)


def positive():
    return pw.Model(lambda x, slope, lift: slope * x[:, 0] + lift, slope=0.0, lift=pw.Positive(1.0))


def convolutional():
    front = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*front, nn.Dropout(0.1), nn.Flatten(), nn.Linear(16, 3))


def attentive():
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, bias=False)
    return nn.Sequential(nn.Embedding(5, 4, padding_idx=0), block, nn.Flatten(), nn.Linear(16, 3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(1, 3, batch_first=True), nn.Linear(3, 1)

    def forward(self, x):
        return self.head(self.cell(x[..., None])[0][:, -1])


class Centred(nn.Linear):
    """Replaces its buffer at each step, which a graph would miss."""

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        self.centre = self.centre.lerp(x.mean(0), 0.1 * self.training)
        return super().forward(x - self.centre)


def annealed():
    steps = 0

    def loss(output, target):
        nonlocal steps
        steps += 1
        return (output[:, 0] - target).square() / steps

    return loss


CLASSES = {"data": (X, LABELS), "outputs": 3}
CAPTURED = {
    "gaussian": {"validation": there(X, Y), "sample_weight": X[:, 0].abs()},
    "data on the device": CLASSES | {"data": there(X, LABELS)},
    "tuned factor": CLASSES | {"data": blobs(100), "factor": "auto", "epochs": 8, "batch_size": 2},
    "heuristic": {"penalty": pw.KL("-abs(theta)"), "factor": "heuristic"},
    "two shapes": {"data": DataLoader(TensorDataset(X, Y), 10, shuffle=True)},
    "members": {"members": 3, "validation": (X, Y)},
    "particles": {"family": pw.Particles(4), "penalty": pw.KL(NORMAL) + pw.MMD(NORMAL)},
    "anchors and averages": {"model": line, "family": "gaussian", "batch_size": 8, "epochs": 12},
    "positive": {
        "model": positive,
        "family": "gaussian",
        "penalty": {"lift": pw.KL(d.Gamma(2.0, 3.0))},
    },
    "families": {"family": {"0": "student-t(5)", "2.bias": "dirac", "*": "laplace"}},
    "no closed form": {"penalty": pw.KL(d.StudentT(*there(torch.tensor(3.0)), 0.0, 0.1))},
    "divergence": {"penalty": pw.Renyi(NORMAL, alpha=0.5)},
    "pretrained": CLASSES | {"pretrained": "0", "random": "last", "factor": None},
    "batch norm": {"model": convolutional, "data": (IMAGES, LABELS), "members": 2},
    "attention": {"model": attentive, "data": (TOKENS, LABELS), "members": 3},
    "recurrent": {"model": Recurrent},
    "autocast": {"autocast": torch.bfloat16},
    "bfloat16": {"model": lambda: mlp(4, 5, 1).bfloat16()},
    "class weights": CLASSES | {"loss": losses.Categorical(class_weight=[1, 2, 3], ignore_index=2)},
    "bernoulli": {"data": (X, LABELS % 2), "loss": losses.Bernoulli(pos_weight=2)},
    "student": {"outputs": 2, "loss": losses.StudentT(4, noise="input")},
    "robust": {"data": (X, LABELS), "loss": losses.BetaRobust(losses.Poisson(), 1.5)},
}
EAGER = {
    "low rank": {"family": "low-rank"},
    "joint prior": {
        "model": line,
        "family": "full",
        "penalty": {"weight": pw.KL(d.MultivariateNormal(torch.zeros(4), torch.eye(4)))},
    },
    "gamma": {"model": positive, "family": {"lift": "gamma"}},
    "groups": {"penalty": {"0.weight": pw.Grouped(pw.KL("-5*norm(theta)"), "rows")}},
    "quadrature": {"penalty": pw.Beta(d.Laplace(0.0, 1.0), beta=1.5)},
    "validated": {"loss": losses.FromDistribution(lambda output: d.Normal(output, 1.0))},
}


@only_on_the_stand_in
def test_the_stand_in_is_strict_and_counts_waits():
    (x,) = there(X)
    for mistake in (
        lambda: x + X,
        lambda: X[LABELS.to(DEVICE)],
        x.numpy,
        lambda: x.normal_(generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"device|numpy"):
            mistake()
    for waiting in (x.cpu, x.nonzero, x.sum().item, lambda: x[x > 0], lambda: x.new_tensor(1.0)):
        assert stand_in.Recorder(DEVICE).rehearse(waiting)[1]
    assert not stand_in.Recorder(DEVICE).rehearse(lambda: x * torch.tensor(2.0))[1]


@pytest.mark.parametrize("name", CAPTURED)
def test_a_captured_fit_is_the_eager_one(name, recordings, monkeypatch):
    captured = trained(**CAPTURED[name])
    assert recordings  # so nothing in its step waits for the device
    monkeypatch.delitem(graphs.RECORDERS, DEVICE.type)
    assert_same(captured, trained(**CAPTURED[name]))


def annealed_by_a_callback(weights):
    def halve(state):
        weights[0] /= 1 + (state.epoch > 4)

    def loss(output, target):
        return (output[:, 0] - target).square() * float(weights[0])

    return {"loss": loss, "callbacks": halve}


def with_own_generator():
    def loss(generator, output, target):
        return (output[:, 0] - target).square() * generator.random()

    return {"loss": functools.partial(loss, np.random.default_rng(0))}


CHANGING = {
    "buffer": lambda: {"model": Centred},
    "closure": lambda: {"loss": annealed()},
    "list": lambda: annealed_by_a_callback([1.0]),
    "array": lambda: annealed_by_a_callback(np.ones(2)),
    "generator in a partial": with_own_generator,
}


@pytest.mark.parametrize("name", CHANGING)
def test_python_state_goes_on_changing(name):
    assert_same(trained(**CHANGING[name]()), trained(**CHANGING[name](), cuda_graphs=False))


def test_graphs_can_be_switched_off(recordings):
    trained(cuda_graphs=False)
    assert not recordings


def test_graphs_outlast_a_callback_that_only_watches(recordings, caplog):
    with caplog.at_level("INFO", "priorwise.engine.graphs"):
        trained(callbacks=lambda state: None, validation=(X, Y))
    assert recordings
    assert not caplog.messages


def test_graphs_give_way_when_validation_runs_out_of_memory(recordings, monkeypatch):
    expected, measure = trained(validation=(X, Y), cuda_graphs=False), Step._measure

    def short_of_memory(step, *arguments):
        if recordings and step._replayed:
            raise torch.OutOfMemoryError
        return measure(step, *arguments)

    monkeypatch.setattr(Step, "_measure", short_of_memory)
    assert_same(trained(validation=(X, Y)), expected)
    assert recordings


def test_under_fsdp_a_loss_runs_where_its_own_tensors_are():
    weights = torch.arange(4.0)

    def loss(output, target):
        return (output * weights).sum(1) - target

    assert fsdp.holds_tensors(losses.as_loss(loss))
    assert not fsdp.holds_tensors(losses.Categorical(class_weight=[1, 2]))
    output = X.to(DEVICE).requires_grad_()
    fsdp.computed_on(weights.device, loss, output, *there(Y)).sum().backward()
    assert_close(output.grad, weights.expand_as(X).to(DEVICE))


@pytest.mark.parametrize("name", EAGER)
def test_other_objectives_train_there(name):
    posterior = trained(**EAGER[name], epochs=5)
    assert posterior.record.ending == "completed"
    assert posterior.predict(X, 4).mean.isfinite().all()


@pytest.mark.parametrize("epochs", [300, 10_000], ids=["eager pass", "compiled pass"])
def test_the_conjugate_posterior_is_found(epochs):
    if epochs > 300 and DEVICE.type != "cuda":
        pytest.skip("only CUDA compiles")
    problem = LinearProblem()
    problem.model.to(DEVICE)
    problem.mean, problem.mean_field_sd = there(problem.mean, problem.mean_field_sd)
    posterior = problem.fit(epochs=epochs)
    assert problem.mean_error(posterior) < 0.1
    assert problem.sd_error(posterior) < 0.05


@only_on_the_stand_in
def test_the_host_seldom_waits_between_steps():
    def waits(rows):
        before = len(stand_in.waits)
        trained(data=blobs(rows), outputs=3, batch_size=2, epochs=1)
        return len(stand_in.waits) - before

    waits(8)  # fills the caches
    assert waits(136) - waits(8) <= 64 / 16


def test_a_fit_frees_its_memory_on_return():
    trained()  # imports make garbage
    gc.collect()
    gc.disable()
    try:
        trained()
        assert not any(type(found) is Step for found in gc.get_objects())
    finally:
        gc.enable()


def test_a_model_on_the_host_reads_a_loader_on_the_device():
    fits = [
        trained(data=DataLoader(TensorDataset(*data), 10), device="cpu", epochs=2)
        for data in ((X, Y), there(X, Y))
    ]
    assert_same(*fits)


@pytest.mark.parametrize("family", ["gaussian", "low-rank", pw.Particles(3)], ids=str)
def test_a_fit_resumes_exactly_and_on_another_device(family, tmp_path):
    options = {"family": family, "validation": (X, Y), "checkpoint": tmp_path / "run"}
    trained(**options, callbacks=lambda state: state.epoch == 3)
    halfway = options["checkpoint"].read_bytes()
    assert_same(trained(**options, resume=True), trained(family=family, validation=(X, Y)))
    options["checkpoint"].write_bytes(halfway)
    assert len(trained(**options, resume=True, device="cpu").history) == 7


def test_a_sweep_ranks_its_rivals(recordings):
    options = {"validation": (X, LABELS), "epochs": 7, "seed": 0, "progress": False}
    swept = pw.sweep(mlp(4, 5, 3).to(DEVICE), (X, LABELS), [0.1, 1], [1, 3], **options)
    assert recordings
    assert swept.best.factor == swept.table.sort_values("validation").factor.iloc[0]


@pytest.mark.parametrize(
    ("options", "answers"),
    [
        ({}, "mean model_std noise_std std"),
        ({"loss": losses.StudentT(5)}, "mean std"),
        ({"data": (X, LABELS), "loss": losses.Poisson()}, "mean std"),
        (CLASSES, "probs labels entropy noise_entropy model_entropy"),
    ],
)
def test_a_saved_posterior_answers_alike_on_either_device(options, answers, tmp_path):
    posterior = trained(**options, family="dirac", members=3, epochs=2)  # so nothing is drawn
    posterior.save(tmp_path / "saved")
    host, back = (
        pw.load(tmp_path / "saved", mlp(4, 5, options.get("outputs", 1)).to(device))
        for device in ("cpu", DEVICE)
    )
    assert_same(posterior, back)
    data = options.get("data", (X, Y))
    expected = host.predict(X)
    for x, y in (data, there(*data)):
        found = back.predict(x)
        for name in answers.split():
            assert_close(getattr(found, name), getattr(expected, name), check_device=False)
        assert_close(found.log_prob(y), expected.log_prob(y), check_device=False)
        assert back.evaluate((x, y)) == pytest.approx(host.evaluate((x, y)), abs=1e-4)
    if "std" in answers:
        assert_close(found.interval(), expected.interval(), check_device=False)
    assert_close(found.sample(2, seed=0), found.sample(2, seed=0))


@pytest.mark.parametrize("family", ["gaussian", "laplace", "full"])
def test_draws_have_the_posteriors_spread(family):
    posterior = trained(line, family=family)
    inputs = torch.cat([torch.zeros(1, 4), torch.eye(4)])
    outputs = posterior.predict(inputs, 2000).outputs[..., 0].to(DEVICE)
    weights = torch.cat([outputs[:, 1:] - outputs[:, :1], outputs[:, :1]], 1)
    assert_close(weights.std(0).double(), flat(posterior.std), rtol=0.15, atol=0)


@pytest.mark.parametrize(("first", "second"), [*itertools.permutations(["cpu", DEVICE])], ids=str)
def test_a_posterior_is_a_prior_on_the_other_device(first, second):
    earlier = trained(device=first)
    penalty = pw.KL(earlier.as_prior())
    later = trained(device=second, penalty=penalty, epochs=2)
    assert later.record.ending == "completed"
    assert flat(later.mean).device == torch.device(second)


@pytest.mark.parametrize(
    "penalty",
    [
        pw.KL("-abs(theta)**1.5"),
        pw.KL(pw.priors.Horseshoe(0.1)),
        pw.MMD(d.Cauchy(0.0, 1.0)),
        pw.Wasserstein(d.StudentT(5.0, 0.0, 1.0)),
    ],
    ids=repr,
)
def test_a_penalty_has_the_hosts_value(penalty):
    assert_close(penalty(*there(Y), 0.1), penalty(Y, 0.1), check_device=False)


@pytest.mark.parametrize("family", ["gaussian", "low-rank"])
def test_variational_moves_to_the_device_and_back(family):
    bnn = pw.Variational(mlp(4, 5, 3), rows=len(X), family=family)
    on_host = bnn.penalty().item()
    assert bnn.to(DEVICE).penalty().item() == pytest.approx(on_host, rel=1e-5)
    optimiser, (x, y) = torch.optim.SGD(bnn.parameters(), 0.1), there(X, LABELS)
    start = bnn.posterior().evaluate((x, y))["nll"]
    for _ in range(5):
        before = len(stand_in.waits)
        optimiser.zero_grad()
        (nn.functional.cross_entropy(bnn(x), y) + bnn.penalty() / len(x)).backward()
        optimiser.step()
    assert family != "gaussian" or not stand_in.waits[before:]
    assert bnn.posterior().evaluate((x, y))["nll"] < start
    assert_same(copy.deepcopy(bnn).cpu().posterior(), bnn.posterior())


def test_variational_has_the_hosts_gradients():
    def gradients(device):
        bnn = pw.Variational(mlp(4, 70_000, 3, 3), rows=len(X)).to(device)  # one tensor is large
        with bnn.mean_weights():
            (bnn(X.to(device)).square().mean() + bnn.penalty() / len(X)).backward()
        return [parameter.grad for parameter in bnn.parameters()]

    assert_close(gradients(DEVICE), gradients("cpu"), check_device=False, rtol=1e-3, atol=1e-4)


def test_compression_retrains_there():
    posterior, data = trained(**CLASSES), (X, LABELS)
    sparse, _ = posterior.prune(0.5, data, validation=data, epochs=2)
    assert sum(int(layer.weight.count_nonzero()) for layer in sparse[::2]) <= 20
    narrow, _ = posterior.prune(0.6, data, unit="neurons", epochs=2)
    assert narrow[0].weight.shape == (3, 4)
    coarse, _ = posterior.quantize(2, data, epochs=2)
    assert len(coarse[0].weight.unique()) <= 4
    assert all(model(*there(X)).isfinite().all() for model in (sparse, narrow, coarse))


def test_plots_take_tensors_from_the_device():
    x, y = there(X[:, :1], Y)
    posterior = trained(lambda: mlp(1, 4, 1), (x, y))
    prediction = posterior.predict(x)
    figures = [
        plots.plot_bands(prediction, x, points=(x, y)),
        plots.plot_reliability(prediction, y),
        posterior.plot(),
    ]
    assert all(figure.axes[0].has_data() for figure in figures)


@pytest.fixture(params=["mps", "default device"])
def surroundings(request, monkeypatch):
    """The stand-in plays an Apple GPU, or the device is torch's default one."""
    if request.param == "default device":
        context = torch.device(DEVICE)
    elif DEVICE.type == "cuda":
        pytest.skip("only the stand-in plays MPS")
    else:
        context = stand_in.as_mps()
        monkeypatch.setattr(devices, "LIMITED_TYPES", {DEVICE.type})
        monkeypatch.delitem(graphs.RECORDERS, DEVICE.type)
    with context:
        yield


@only_on_the_stand_in
def test_as_mps_the_stand_in_refuses_what_that_lacks():
    (x,) = there(X)
    lacking = x.double, lambda: torch.special.ndtri(x), lambda: X.to(DEVICE, non_blocking=True)
    with stand_in.as_mps():
        for call in lacking:
            with contextlib.suppress(TypeError, RuntimeError):
                call()
        assert_close((x.erf() + 1).cpu(), X.erf() + 1)
    assert len(stand_in.refusals) == len(lacking)
    stand_in.refusals.clear()


MANY, MANY_LABELS = blobs(64)
RAW, PRICES = 100 + 20 * MANY, 5_000 + 300 * (MANY[:, 0] / 2 + MANY[:, 1].sin() / 4)


@pytest.mark.parametrize("y", [MANY_LABELS, PRICES], ids=["labels", "numbers"])
@pytest.mark.parametrize("way", ["network", "laplace", "mean field"])
def test_networks_work_in_other_surroundings(way, y, surroundings, tmp_path):
    with torch.device("cpu"):
        model = mlp(4, 5, 1 if y is PRICES else 3).to(DEVICE)
    if way == "laplace":
        posterior = pw.laplace(model, (RAW, y))
    elif way == "network":
        posterior = fit(model, (RAW, y), family=None, epochs=3)
    else:
        loader = DataLoader(TensorDataset(RAW, y), 32)
        posterior = fit(model, loader, validation=(RAW, y), epochs=2)
    check_answers(posterior, model, y, tmp_path)


def test_a_linear_model_is_solved_in_other_surroundings(surroundings, tmp_path):
    posterior = fit(line().to(DEVICE), (RAW, PRICES))
    with torch.device("cpu"):
        on_host = fit(line(), (RAW, PRICES))
    assert_close(posterior.mean, on_host.mean, check_device=False, rtol=0.02, atol=0.05)
    check_answers(posterior, line().to(DEVICE), PRICES, tmp_path)


def test_a_prior_on_functions_works_in_other_surroundings(surroundings, monkeypatch):
    monkeypatch.setattr("priorwise.engine.function_space.mean._MOST_STEPS", 8)
    monkeypatch.setattr("priorwise.engine.function_space.hook._OTHER_POINTS", 32)
    with torch.device("cpu"):
        model, x = mlp(1, 8, 1), torch.linspace(-2, 2, 16)[:, None]
    process = pw.priors.GaussianProcess(length_scale=2.0, amplitude=1.0, mean=0.0)
    given = {"penalty": pw.FunctionKL(process), "loss": losses.Gaussian(0.1), "family": None}
    posterior = fit(model.to(DEVICE), (x, x / 2), epochs=2, **given)
    prediction = posterior.predict(x)
    assert (prediction.mean.cpu() - x / 2).abs().max() < 0.2
    mean, covariance = JointModel(posterior, 4)(x[None].double())
    assert_close(mean[0].float().cpu(), prediction.mean.cpu(), atol=1e-4, rtol=0)
    sds = covariance[0].diagonal().sqrt().float().cpu()
    assert_close(sds, prediction.model_std[:, 0].cpu(), atol=0, rtol=0.01)


def test_variational_moves_to_other_surroundings(surroundings):
    bnn = pw.Variational(mlp(4, 5, 3), rows=len(X)).to(DEVICE)
    (bnn(*there(X)).square().mean() + bnn.penalty()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in bnn.parameters())


@pytest.mark.parametrize("y", [MANY_LABELS.numpy(), PRICES.numpy()], ids=["labels", "numbers"])
def test_estimators_stay_on_the_host_under_a_default_device(y, tmp_path):
    kind, x = tabular.Regressor if y.dtype.kind == "f" else tabular.Classifier, RAW.numpy()

    def answers():
        kind(epochs=5, random_state=0).fit(x, y).calibrate(x, y).save(tmp_path / "saved")
        loaded = pickle.loads(pickle.dumps(tabular.load(tmp_path / "saved")))
        ranges = loaded.predict_interval if kind is tabular.Regressor else loaded.predict_set
        return loaded.predict(x), ranges(x), loaded.predict_distribution(x).metrics(y)["nll"]

    with torch.device(DEVICE):
        found = answers()
    assert_close(found, answers())


def check_answers(posterior, model, y, folder):
    assert {each.device for each in posterior.std.values()} == {DEVICE}
    posterior.save(folder / "saved")
    loaded = pw.load(folder / "saved", model)
    assert_same(posterior, loaded)
    assert math.isfinite(loaded.evaluate((RAW, y), samples=4)["nll"])
    calibrated = loaded.calibrate((RAW, y), samples=4).predict(RAW, 4)
    if y is PRICES:
        low, high = loaded.predict(RAW, 4).interval()
        assert (low < high).all()
        low, high = (end.cpu() for end in calibrated.interval(0.9))
        covered = (low.view(-1) <= y) & (y <= high.view(-1))
    else:
        covered = calibrated.sets(0.9).cpu().gather(1, y[:, None])
    assert covered.float().mean() > 0.75
