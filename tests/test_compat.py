"""Torch's private parts: only `compat` names them, and torch still behaves as it is expected to."""

import ast
import importlib.util
from pathlib import Path

import pytest
import torch
from torch import nn

import priorwise
from priorwise._util import compat
from priorwise.errors import PriorwiseError

ROOT = Path(priorwise.__file__).parent
# Migrations read the attributes of old pickles.
EXEMPT = ("_util/compat.py", "migrations/")
PRIVATE = {
    name
    for owner in (torch, torch.Tensor, nn.Linear(1, 1), nn.modules.conv, torch.autograd.Variable)
    for name in dir(owner)
    if name.startswith("_") and not name.startswith("__")
} | {"_linear_pointwise", "_schema", "aten"}


def private_names(path):
    """Those read from anything but the code's own `self`, `cls` or `super()`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and node.attr in PRIVATE:
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                dotted = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                if dotted.startswith("torch.") and "._" in dotted:
                    yield dotted


def test_only_compat_names_torchs_private_parts():
    files = {path.relative_to(ROOT).as_posix(): path for path in ROOT.rglob("*.py")}
    found = {name: set(private_names(path)) for name, path in files.items()}
    assert not {name: used for name, used in found.items() if used and not name.startswith(EXEMPT)}


def fresh_compat():
    spec = importlib.util.spec_from_file_location("fresh_compat", compat.__file__)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_missing_function_is_named_when_it_is_first_needed(monkeypatch):
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    with pytest.raises(PriorwiseError, match=r"_current_autograd_node.*earlier torch"):
        fresh_compat().current_autograd_node()


def test_convolutions_are_known_without_their_base_class(monkeypatch):
    monkeypatch.delattr(nn.modules.conv, "_ConvNd")
    assert isinstance(nn.ConvTranspose2d(1, 1, 1), fresh_compat().CONVOLUTION)


def test_an_activation_whose_operator_has_changed_is_left_to_autograd(monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "tanh_backward", torch.ops.aten.threshold_backward)
    assert compat.activation_gradients().keys() >= {nn.ReLU}
    assert nn.Tanh not in compat.activation_gradients()


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.SiLU()),
        *(nn.GELU("tanh"), nn.ELU(0.5), nn.LeakyReLU(0.2), nn.Softplus(2.0)),
    ],
    ids=str,
)
def test_activation_gradients_match_autograd(layer):
    x, grad = torch.linspace(-3, 3, 10).requires_grad_(), torch.linspace(1, 2, 10)
    (y := layer(x)).backward(grad)
    found = compat.activation_gradients()[type(layer)](layer, grad, x.detach(), y.detach())
    torch.testing.assert_close(found, x.grad)


def test_versions_views_and_hooks():
    x, layer = torch.zeros(2), nn.Linear(1, 1)
    before = compat.version(x)
    x[0].add_(1)
    assert compat.version(x) > before
    assert compat.view_base(x[0]) is x and compat.view_base(x) is None
    assert not compat.has_forward_hooks(layer)
    layer.register_forward_pre_hook(lambda *_: None)
    assert compat.has_forward_hooks(layer)


def test_a_hook_can_find_its_node_and_the_end_of_backward():
    x, events = torch.ones((), requires_grad=True), []
    y = x.exp()

    def hook(grad):
        compat.call_after_backward(lambda: events.append(x.grad is not None))
        events.append(compat.current_autograd_node().name())

    y.register_hook(hook)
    y.backward()
    assert events == [y.grad_fn.name(), True]


def test_torch_still_has_the_methods_that_variational_overrides():
    assert hasattr(nn.Module, "_apply") and hasattr(nn.Module, "_replicate_for_data_parallel")


# Canaries for control flow that reads torch's messages and the names of autograd's nodes.


def test_a_distribution_refuses_nan_in_the_known_words():
    with pytest.raises(ValueError, match="nan") as caught:
        torch.distributions.Normal(torch.tensor(torch.nan), 1.0, validate_args=True)
    assert compat.is_constraint_error(caught.value)


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad, torch.func.jacrev])
def test_a_transform_refuses_a_custom_function_in_the_known_words(transform):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    with pytest.raises(RuntimeError) as caught:
        transform(lambda x: Identity.apply(x).sum())(torch.ones(2))
    assert compat.is_transform_error(caught.value)


def test_vmap_warns_of_a_loop_in_the_known_words():
    with pytest.warns(UserWarning, match="^There is a performance drop"):
        torch.func.vmap(torch.histc)(torch.ones(2, 3))


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("SigmoidBackward", torch.sigmoid),
        ("SoftmaxBackward", lambda x: x.softmax(-1)),
        ("ExpBackward", torch.exp),
        ("SoftplusBackward", nn.functional.softplus),
        ("View", lambda x: x.view(-1)),
        ("Squeeze", torch.squeeze),
        ("TBackward", torch.t),
        ("ToCopyBackward", torch.Tensor.double),
    ],
)
def test_autograd_names_its_nodes_in_the_known_way(name, operation):
    node = operation(torch.ones(1, 2, requires_grad=True)).grad_fn
    assert node.name().startswith(name) and type(node).__name__.startswith(name)
    assert type(node.next_functions[0][0]).__name__ == "AccumulateGrad"
