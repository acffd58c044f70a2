"""Each row's derivatives, and the loss's curvature, against dense autograd."""

import pytest
import torch
from torch import nn

import priorwise as pw
from priorwise import losses
from priorwise.curvature import Jacobians
from priorwise.curvature.jacobians import each_output
from priorwise.data.batches import Batch
from priorwise.models.inspection.info import inspect_model
from priorwise.models.linearised import LinearisedModel, _by_differences


class Calls(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(modules)

    def forward(self, x):
        return self.function(x, **self.parts)


class Conv1D(nn.Module):
    """GPT-2's dense layer."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(3, 2)), nn.Parameter(torch.randn(2))

    def forward(self, x):
        return x @ self.weight + self.bias


def dense():
    return nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Linear(5, 2, bias=False))


def convolution(**options):
    return nn.Sequential(nn.Conv2d(2, 2, **options), nn.Tanh(), nn.Flatten(), nn.LazyLinear(2))


def attention(batch_first):
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=batch_first)
    axis = 0 if batch_first else 1
    return Calls(lambda x, f: f(x.movedim(0, axis)).movedim(axis, 0)[:, 0, :2], f=layer)


# A model, the shape of a row, and how many of its layers give factors.
MODELS = {
    "dense": (dense, (3,), 2),
    "sequence": (dense, (3, 3), 2),
    "transposed": (Conv1D, (3,), 1),
    "strided": (lambda: convolution(kernel_size=(2, 3), stride=2, padding=(1, 0)), (2, 4, 5), 2),
    "dilated": (
        lambda: convolution(kernel_size=2, dilation=(2, 1), padding="same", padding_mode="reflect"),
        (2, 4, 4),
        2,
    ),
    "grouped": (lambda: convolution(kernel_size=2, groups=2), (2, 3, 3), 1),
    "one axis": (lambda: nn.Sequential(nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2)), (2, 4), 1),
    "twice": (lambda: Calls(lambda x, f: f(f(x).tanh()), f=nn.Linear(3, 3)), (3,), 1),
    "read outside": (lambda: Calls(lambda x, f: f(x) @ f.weight, f=nn.Linear(3, 2)), (3,), 0),
    "rows mix": (lambda: Calls(lambda x, f: f(x).cumsum(0), f=nn.Linear(3, 2)), (3,), 0),
    "attention": (lambda: attention(True), (3, 4), 2),
    "time first": (lambda: attention(False), (3, 4), 2),
    "recurrent": (
        lambda: Calls(lambda x, f: f(x)[0][:, -1], f=nn.LSTM(2, 2, batch_first=True)),
        (3, 2),
        0,
    ),
    "scripted": (lambda: torch.jit.script(dense()), (3,), 0),
}


def case(name, dtype=torch.float64):
    torch.manual_seed(0)
    make, shape, factored = MODELS[name]
    model, x = make().to(dtype).eval(), torch.randn(5, *shape, dtype=dtype)
    output = model(x)
    rows = [
        torch.autograd.grad(y, [*model.parameters()], retain_graph=True) for y in output.flatten()
    ]
    jacobian = torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])
    return model, x, output.detach(), jacobian.unflatten(0, (5, -1)), factored


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", MODELS)
def test_jacobians_are_autograds(name):
    model, x, output, expected, factored = case(name)
    jacobians = Jacobians(model, inspect_model(model).sites, Batch((x,), {}))
    torch.testing.assert_close(jacobians.matrix(Batch((x,), {})), (output, expected))
    assert len(jacobians.layouts) == factored


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", MODELS)
def test_a_linearised_model_adds_the_jacobian_times_its_step(name):
    model, x, output, jacobian, _ = case(name, torch.float32)
    steps = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    change = jacobian @ torch.cat([step.flatten() for step in steps.values()])
    expected = output + change.view_as(output)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(
                LinearisedModel(model, steps)(x), expected, atol=1e-4, rtol=0
            )
    if name != "scripted":
        torch.testing.assert_close(
            _by_differences(model, steps, (x,), {}), expected, atol=1e-4, rtol=0
        )


def test_loaded_weights_leave_the_original_alone():
    model, x, output, *_ = case("dense")
    batch, other = Batch((x,), {}), dense().double()
    sites = inspect_model(model).sites[-1:]
    jacobians = Jacobians(model, sites, batch)
    jacobians.load(dict(other.named_parameters()))
    torch.testing.assert_close(
        jacobians.matrix(batch), Jacobians(other, sites, batch).matrix(batch)
    )
    assert torch.equal(model(x), output)


def test_a_positive_parameter_takes_part_through_its_logarithm():
    model = pw.Model(lambda x, a, b: a * x + b**2, a=1.0, b=pw.Positive(3.0))
    batch = Batch((torch.tensor([2.0, 5.0]),), {})
    found = Jacobians(model, inspect_model(model).sites, batch).matrix(batch)[1]
    assert found[:, 0].tolist() == [[2.0, 18.0], [5.0, 18.0]]


def curvature(loss, output, target, **learned):
    roots = loss.curvature_root(output, target, each_output(output), **learned).flatten(2)
    return torch.einsum("kri,krj->rij", roots, roots)


def gamma(output):
    return torch.distributions.Gamma(output[:, 0].exp(), output[:, 1].exp())


@pytest.mark.parametrize(
    "loss",
    [
        losses.Gaussian([0.5, 2.0]),
        losses.Gaussian("input"),
        losses.Laplace(0.5),
        losses.Laplace("input"),
        losses.StudentT(3, 0.5),
        losses.StudentT(3, "input"),
        losses.Poisson(),
        losses.Bernoulli(),
        losses.Categorical(),
        losses.FromDistribution(gamma),
    ],
    ids=repr,
)
def test_a_likelihoods_curvature_is_the_covariance_of_its_score(loss):
    torch.manual_seed(0)
    output = torch.tensor([[0.4, -0.3]], dtype=torch.float64).repeat(60_000, 1).requires_grad_()
    target = loss.distribution(output).sample()
    (scores,) = torch.autograd.grad(loss(output, target).sum(), output)
    found = curvature(loss, output[:1].detach(), target[:1])[0]
    torch.testing.assert_close(found, scores.T.cov(), rtol=0.05, atol=0.02 * float(found.max()))


class Focal(losses.Bernoulli):
    def __call__(self, output, target):
        return 3 * super().__call__(output, target)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (losses.Categorical(1, [1, 2, 3], ignore_index=-1), torch.tensor([[2, -1], [0, 1]])),
        (losses.Bernoulli(pos_weight=3.0), torch.arange(12).view(2, 3, 2) % 2),
        (Focal(), torch.arange(12).view(2, 3, 2) % 2),
        (losses.as_loss(nn.MSELoss(reduction="none")), torch.zeros(2, 3, 2)),
        (losses.BetaRobust(losses.Gaussian(3.0), 1.1), torch.zeros(2, 3, 2)),
    ],
)
def test_any_other_curvature_is_the_hessian(loss, target):
    torch.manual_seed(0)
    output = torch.randn(2, 3, 2, dtype=torch.float64)
    hessian = torch.autograd.functional.hessian(lambda at: loss(at, target).sum(), output)
    expected = torch.stack([hessian.view(2, 6, 2, 6)[row, :, row] for row in range(2)])
    torch.testing.assert_close(curvature(loss, output, target), expected)


def test_a_straight_loss_has_the_information_of_its_likelihood():
    output, target = torch.tensor([[1.0], [-3.0]]), torch.zeros(2, 1)
    found = curvature(losses.as_loss(lambda f, y: 2 * (f - y).abs()), output, target)
    torch.testing.assert_close(found, curvature(losses.Laplace(0.5), output, target))
