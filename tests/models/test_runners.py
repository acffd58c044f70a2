"""Every faster way to train agrees with plain autograd on the user's own module."""

import copy
import functools
import random
from types import SimpleNamespace

import pytest
import torch
from problems import fit, mlp
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from priorwise import losses
from priorwise._util import compat
from priorwise.data.batches import Batch
from priorwise.models import fast_cpu
from priorwise.models.runners import CompiledRunner, RowLoss, choose_runner, purity
from priorwise.models.runners.mlp import as_mlp
from priorwise.objective.losses import as_loss


def compare(model, x, y, loss, rows, weight=None, compiled=False):
    """Returns the runner, after checking its sums, gradients and forward pass."""
    output = model(x.clone())
    starts = dict(model.named_parameters()) | loss.start(output, y)
    weights = {n: p.detach() + 0.05 * torch.randn(rows, *p.shape).to(x) for n, p in starts.items()}
    gradients = {name: torch.zeros_like(each) for name, each in weights.items()}
    batch, given = Batch((x,), {}, y, weight), x.clone()

    def row_losses(output, target, others):
        return loss(output, target, **others)

    output_fn = RowLoss(row_losses, batch, summed=False)
    manual = loss.value_and_grad
    runner = choose_runner(model, weights, gradients, batch, output_fn, None, compiled and manual)
    assert isinstance(runner, CompiledRunner) == bool(compiled and manual)
    for gradient in gradients.values():
        gradient.fill_(1)  # they are added to
    sums = runner.backward(batch, row_losses, manual)
    with torch.no_grad():
        by_row = runner.outputs(batch, output_fn)
    assert torch.equal(x, given)
    for row in range(rows):
        twin = copy.deepcopy(model)
        leaves = {name: each[row].clone().requires_grad_() for name, each in weights.items()}
        for name, parameter in twin.named_parameters():
            parameter.data, leaves[name] = leaves[name].data, parameter
        learned = {name: leaves[name] for name in leaves.keys() - dict(twin.named_parameters())}
        expected = loss(twin(x.clone()), y, **learned)
        assert_close(by_row[row], expected, rtol=1e-4, atol=1e-4)
        if weight is not None:
            column = weight if weight.ndim == 1 else weight[:, row * weight.shape[1] // rows]
            expected = expected * column
        expected.sum().backward()
        assert_close(sums[row], expected.sum(), rtol=1e-4, atol=1e-4)
        for name, gradient in gradients.items():
            grad = 0 * leaves[name] if leaves[name].grad is None else leaves[name].grad
            assert_close(gradient[row] - 1, grad, rtol=1e-3, atol=1e-3)
    return runner


ACTIVATIONS = [nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.SiLU(inplace=True), nn.GELU("tanh")]
ACTIVATIONS += [nn.GELU(), nn.ELU(0.5, inplace=True), nn.LeakyReLU(0.3), nn.Softplus(2, 1)]


@pytest.mark.parametrize(("rows", "compiled"), [(1, False), (4, False), (2, True)])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda layer: type(layer).__name__)
def test_an_mlp_needs_no_autograd(activation, rows, compiled, monkeypatch):
    inner = nn.Sequential(nn.Linear(6, 5, bias=False), activation, nn.Identity())
    model = nn.Sequential(nn.Flatten(), nn.Tanh(), inner, nn.Linear(5, 4), nn.Tanh(), nn.ReLU())
    model.append(nn.Linear(4, 3))
    x, y, loss = torch.randn(9, 2, 3), torch.arange(9) % 3, losses.Categorical()
    runner = compare(model, x, y, loss, rows, compiled=compiled)
    monkeypatch.delattr(torch.autograd, "backward")
    monkeypatch.delattr(torch.autograd, "grad")
    assert runner.backward(Batch((x,), {}, y), None, loss.value_and_grad).shape == (rows,)


LOSSES = {
    "categorical": (losses.Categorical(), lambda: torch.arange(8.0)[:, None] % 2),
    "padded": (losses.Categorical(ignore_index=2), lambda: torch.arange(8) % 3),
    "labels": (losses.Bernoulli(), lambda: torch.rand(8, 2) < 0.5),
    "learned noise": (losses.Gaussian(), lambda: torch.randn(8, 2)),
    "fixed noise": (losses.Gaussian([0.5, 2.0]), lambda: torch.randint(5, (8, 2))),
    "predicted noise": (losses.Gaussian("input"), lambda: torch.randn(8)),
    "median": (losses.Laplace(), lambda: torch.randn(8, 2)),
    "tails": (losses.StudentT(3.0, noise=0.5), lambda: torch.randn(8, 2)),
    "predicted tails": (losses.StudentT(3.0, noise="input"), lambda: torch.randn(8)),
    "student": (losses.StudentT(), lambda: torch.randn(8, 2)),
    "student of predicted noise": (losses.StudentT(noise="input"), lambda: torch.randn(8)),
    "counts": (losses.Poisson(), lambda: torch.randint(4, (8, 2)) ** 3),
    "dispersed counts": (losses.NegativeBinomial(), lambda: torch.randint(4, (8, 2)) ** 3),
    "geometric counts": (losses.NegativeBinomial(1.0), lambda: torch.randint(4, (8, 2))),
    "by autograd": (losses.ZeroInflated(), lambda: torch.randint(4, (8, 2))),
}


@pytest.mark.parametrize("weight", [None, (8,), (8, 2)], ids=str)
@pytest.mark.parametrize(("rows", "compiled"), [(2, False), (6, False), (6, True)])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_weights(name, rows, compiled, weight):
    loss, targets = LOSSES[name]
    weight = weight and torch.rand(weight)
    compare(mlp(3, 4, 2), torch.randn(8, 3), targets(), loss, rows, weight, compiled)


@pytest.mark.parametrize("seed", range(24))
def test_the_compiled_pass_at_any_shape(seed):
    """Widths and batches on either side of a vector, a tile and a chunk."""
    torch.manual_seed(seed)
    rng, dtype = random.Random(seed), torch.float64 if seed % 4 == 0 else torch.float32
    widths = [rng.choice([1, 2, 7, 15, 16, 17, 48, 65, 128]) for _ in range(rng.randint(2, 4))]
    batch = rng.choice([1, 2, 16, 33, 100, 257, 600])
    x, y = torch.randn(batch, widths[0], dtype=dtype), torch.randn(batch, widths[-1], dtype=dtype)
    weight = torch.rand(batch, 3, dtype=dtype) / batch
    compare(mlp(*widths).to(dtype), x, y, losses.Gaussian(), 3, weight, compiled=True)


class Written(nn.Module):
    """Each subclass is one way in which users write a network."""

    def __init__(self, outputs=3):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(6, 5), nn.Linear(5, 5), nn.Linear(5, outputs)
        self.layers, self.act = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 5)]), functional.gelu
        self.width, self.calls, self.seen = 6, 0, []
        self.off, self.on = nn.Dropout(0.0), nn.Dropout(0.5)


def written(forward, outputs=3):
    return type("Net", (Written,), {"forward": forward})(outputs)


def looped(self, x):
    x = self.a(x.flatten(1) if x.dim() > 2 else x)
    for index, layer in enumerate(self.layers):
        x = layer(x)
        if index < len(self.layers) - 1:
            x = torch.nn.functional.leaky_relu(x, 0.2)
    return self.c(x)


MLPS = {
    "functions": lambda s, x: s.c(torch.tanh(s.b(functional.relu(s.a(x.view(x.size(0), -1)))))),
    "methods": lambda s, x: s.c(s.off(s.a(x.reshape(-1, s.width)).sigmoid())),
    "a layer twice": lambda s, x: s.c(s.b(s.act(s.b(s.a(x.view(x.shape[0], -1)))))),
    "log_softmax": lambda s, x: functional.log_softmax(s.c(s.a(x.flatten(1)).relu()), dim=1),
    "a loop": looped,
}


def is_mlp(model, x):
    return as_mlp(model, dict(model.named_parameters()), (x,)) is not None


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("name", MLPS)
def test_a_custom_class_takes_the_fast_path(name, rows):
    model, x = written(MLPS[name]), torch.randn(9, 2, 3)
    assert is_mlp(model, x)
    compare(model, x, torch.arange(9) % 3, losses.Categorical(), rows)
    compare(model, x, torch.randn(9, 3), losses.Gaussian(), rows)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    "loss", [losses.Gaussian(), losses.Gaussian(0.5), losses.Laplace()], ids=str
)
def test_a_squeezed_output(loss, rows):
    model, x = written(lambda s, x: s.c(s.a(x).relu()).squeeze(), 1), torch.randn(9, 6)
    assert is_mlp(model, x)
    compare(model, x, torch.randn(9), loss, rows, torch.rand(9))


def counting(self, x):
    self.calls += 1
    return self.c(self.a(x))


NOT_MLPS = {
    "a counter": counting,
    "a log": lambda s, x: s.seen.append(1) or s.c(s.a(x)),
    "the mode": lambda s, x: s.c(s.a(x).relu() if s.training else s.a(x)),
    "the batch's size": lambda s, x: s.c(s.a(x).relu() if x.size(0) > 8 else s.a(x)),
    "a setting from it": lambda s, x: s.c(functional.leaky_relu(s.a(x), 1 / x.size(0))),
    "its length": lambda s, x: s.c(s.a(x).relu() if len(x) > 8 else s.a(x)),
    "its values": lambda s, x: s.c(s.a(x).relu() if x[0, 0] > 1 else s.a(x)),
    "chance": lambda s, x: s.c(s.a(x).relu() if random.random() < 0.5 else s.a(x)),
    "dropout": lambda s, x: s.c(s.on(s.a(x))),
    "a skip": lambda s, x: s.c((h := s.a(x)) + s.b(h)),
    "a dead end": lambda s, x: (h := s.a(x), h.relu(), s.c(h))[2],
    "arithmetic": lambda s, x: s.c(s.a(x / 255)),
    "across rows": lambda s, x: s.c(s.a(x)).softmax(0),
    "softmax within": lambda s, x: s.c(s.a(x).softmax(1)),
    "sequences": lambda s, x: s.c(s.a(x.view(-1, 1, 6))),
}


@pytest.mark.parametrize("name", NOT_MLPS)
def test_anything_else_runs_its_forward(name):
    assert not is_mlp(written(NOT_MLPS[name]), torch.randn(9, 6))


def test_an_unknown_opcode_falls_back_to_autograd(monkeypatch):
    model, x, y = written(MLPS["functions"]), torch.randn(9, 6), torch.arange(9) % 3
    assert not compare(model, x, y, losses.Categorical(), 1).runs_user_code
    known = purity.dis.get_instructions

    def with_a_new_one(code):
        return [*known(code), SimpleNamespace(opname="OF_A_LATER_PYTHON")]

    monkeypatch.setattr(purity, "dis", SimpleNamespace(get_instructions=with_a_new_one))
    assert compare(model, x, y, losses.Categorical(), 1).runs_user_code


def test_a_mode_may_change_a_setting():
    class Slanted(Written):
        def train(self, mode=True):
            self.slope = 0.5 * mode
            return super().train(mode)

        def forward(self, x):
            return self.c(functional.leaky_relu(self.a(x), self.slope))

    assert not is_mlp(Slanted().train(), torch.randn(9, 6))


@pytest.mark.parametrize("rows", [1, 4])
def test_an_activation_does_not_take_a_stray_weight_for_its_own(rows):
    model = written(MLPS["functions"])
    model.weight = nn.Parameter(torch.randn(5, 5))
    compare(model, torch.randn(9, 6), torch.arange(9) % 3, losses.Categorical(), rows)


def test_a_layers_weight_may_be_used_without_its_bias():
    model = written(lambda s, x: s.c(functional.linear(s.a(x), s.linear.weight)))
    model.linear, model.weight = nn.Linear(5, 5), None  # both names now look harmless
    compare(model, torch.randn(9, 6), torch.arange(9) % 3, losses.Categorical(), 1)


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.run, self.body = forward, mlp(128, 128, 128, 3)

    def forward(self, x):
        return self.run(self.body, x)


def input_gradient(body, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(body(x).square().sum(), x, create_graph=True)[0][:, :3]


WIDE = {
    "stack": lambda: mlp(128, 128, 128, 3),
    "sequences": lambda: Custom(lambda body, x: body(x.view(64, 2, 128).repeat(2, 1, 1)).sum(1)),
    "in place": lambda: Custom(lambda body, x: body[2:](body[0](x[:, None]).relu_())[:, 0]),
    "checkpointed": lambda: Custom(functools.partial(checkpoint, use_reentrant=False)),
    "input gradient": lambda: Custom(input_gradient),
    "vmap inside": lambda: Custom(lambda body, x: torch.vmap(body)(x[None])[0]),
}


@pytest.mark.parametrize("name", WIDE)
def test_wide_layers(name):
    x, y = torch.randn(128, 128), torch.arange(128) % 3
    compare(WIDE[name](), x, y, losses.Categorical(), 2, torch.rand(128, 2))


@pytest.mark.parametrize("size", [18, 19])
def test_pooling_with_ties_and_odd_sizes(size):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
    model.append(nn.Linear(256, 3))
    x, y = torch.randn(16, 1, size, size), torch.arange(16) % 3
    x[:, :, :8] = 0
    compare(model, x, y, losses.Categorical(), 1)
    layers = fit(model, (x, y), epochs=1, factor=1.0).mean_model().modules()
    assert not any("forward" in vars(layer) for layer in layers)


class Images(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.flatten, self.layouts = flatten, []
        self.body = nn.Sequential(nn.Conv2d(2, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2))
        self.head = nn.Linear(64, 3)

    def forward(self, x):
        self.layouts.append(x.is_contiguous())
        return self.head(self.flatten(self.body(x)))


@pytest.mark.parametrize(
    ("flatten", "as_given"),
    [
        (lambda h: h.flatten(1), False),
        (lambda h: h.view(len(h), -1), True),
        (lambda h: h.as_strided((len(h), 64), (64, 1)), True),
    ],
    ids=["flatten", "view", "strides"],
)
def test_channels_go_last_only_where_the_model_does_not_mind(flatten, as_given):
    x, y = torch.randn(8, 2, 6, 6), torch.arange(8) % 3
    runner = compare(Images(flatten), x, y, losses.Categorical(), 1)
    assert runner.replica(0).layouts[-1] == as_given


def test_one_switch_turns_off_the_fast_cpu_code(monkeypatch):
    monkeypatch.setattr(fast_cpu, "ENABLED", False)
    for name in ("_onednn_linear", "_Linear", "_MaxPool2x2"):
        monkeypatch.delattr(fast_cpu, name)
    x, y, loss = torch.randn(128, 2, 6, 6), torch.arange(128) % 3, losses.Categorical()
    assert compare(Images(nn.Flatten()), x, y, loss, 1).replica(0).layouts[-1]
    for name in ("stack", "sequences"):
        compare(WIDE[name](), torch.randn(128, 128), y, loss, 2)


def test_a_loss_may_take_a_view_of_images():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 2, 1))
    loss = as_loss(lambda output, y: (output.view(len(y), -1) - y).square().sum(1))
    compare(model, torch.randn(8, 3, 4, 4), torch.randn(8, 32), loss, 1)


def test_a_loss_may_take_a_view_of_one_row():
    def loss(output, y, _):
        return (output.view(-1) - y.view(-1)).view(-1, 2).square().sum(1)

    model, batch = mlp(3, 4, 2), Batch((torch.randn(8, 3),), {}, torch.randn(8, 2))
    weights = {n: p.detach().expand(3, *p.shape).clone() for n, p in model.named_parameters()}
    gradients = {name: torch.zeros_like(each) for name, each in weights.items()}
    runner = choose_runner(model, weights, gradients, batch, RowLoss(loss, batch, summed=False))
    last = batch.map(lambda tensor: tensor[:1])
    assert_close(runner.backward(last, loss), loss(model(*last.args), last.target, {}).expand(3))


def test_a_weight_may_be_a_buffer():
    model = mlp(3, 8, 2)
    del model[0].weight
    model[0].register_buffer("weight", torch.randn(8, 3))
    compare(model, torch.randn(8, 3), torch.arange(8) % 2, losses.Categorical(), 1)


def test_a_loss_that_compares_rows_keeps_members_apart():
    def centred(output, y, _):
        return (output[:, 0] - output.mean() - y) ** 2

    model, batch = mlp(3, 4, 1), Batch((torch.randn(8, 3),), {}, torch.randn(8))
    weights = {n: p.detach().expand(3, *p.shape).clone() for n, p in model.named_parameters()}
    gradients = {name: torch.zeros_like(each) for name, each in weights.items()}
    runner = choose_runner(model, weights, gradients, batch, RowLoss(centred, batch, summed=False))
    weights["2.bias"][1] += 5
    expected = centred(model(*batch.args), batch.target, {}).sum()
    assert_close(runner.backward(batch, centred), expected.expand(3))


@pytest.mark.parametrize(
    "operators",
    [object(), SimpleNamespace(_linear_pointwise=torch.ops.aten.mm)],
    ids=["gone", "changed"],
)
def test_torchs_private_product_is_used_only_as_it_is_known(operators, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", operators)
    assert not compat.has_onednn_linear()
