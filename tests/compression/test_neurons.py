import pytest
import torch
from problems import blobs, fit, mlp
from torch import nn
from torch.nn import functional

from priorwise.errors import ModelError


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def convolution(run, width, **parts):
    return Net(run, conv=nn.Conv2d(2, 6, 3), out=nn.Linear(width, 3), **parts)


def dense(run, **parts):
    return Net(lambda m, x: run(m, x.flatten(1)), a=nn.Linear(72, 8), out=nn.Linear(8, 3), **parts)


def two_heads(m, x):
    hidden = 2 * m.a(x).tanh()
    return m.out(hidden) + m.other(functional.leaky_relu(hidden, 0.3))


def residual(m, x):
    hidden = m.a(x)
    return m.out(hidden + m.block(hidden))


def tied():
    model = dense(lambda m, x: m.out(m.c(m.b(m.a(x).relu()))), b=nn.Linear(8, 8), c=nn.Linear(8, 8))
    model.c.weight = model.b.weight
    return model


def frozen_reader():
    model = dense(lambda m, x: m.out(m.a(x).relu()))
    model.out.requires_grad_(False)
    return model


def auxiliary(m, x):
    hidden = m.a(x).sigmoid()
    return m.out(hidden) + m.other(hidden) if m.training else m.out(hidden)


class Optional(Net):
    def forward(self, x, extra=None):
        return self.run(self, x.flatten(1), extra)


def optional(run):
    return Optional(run, a=nn.Linear(72, 8), out=nn.Linear(8, 3), other=nn.Linear(8, 3))


def in_place(m, x):
    hidden = m.a(x)
    return m.out(functional.elu(hidden, inplace=True)) + m.other(hidden)


def hooked():
    model = dense(lambda m, x: m.out(m.a(x)))
    model.a.register_forward_hook(lambda layer, inputs, output: output.softmax(1))
    return model


def branching(run, block=None):
    """A parent that cannot be traced, whose child `b` can. Its `c` is always called whole."""
    return dense(
        lambda m, x: m.out(m.c(run(m, m.a(x)))) if x.sum() < 1e9 else 0,
        b=block or mlp(8, 6, 8),
        c=mlp(8, 4, 8),
    )


def layer_by_layer(m, x):
    sums = 0
    for layer in m.b:
        sums = sums + (x := layer(x)).mean(1, keepdim=True)
    return x + sums


def remembering(m, x):
    m.hidden = m.first(x).relu()
    return m.second(m.hidden)


def hooked_transformer():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    layer.dropout.register_forward_hook(lambda layer, inputs, output: output.softmax(-1))
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(72, 3))


def branching_in_training(m, x):
    hidden = m.a(x).sigmoid()
    return m.out(hidden) + m.other(hidden) if m.training and x.sum() < 1e9 else m.out(hidden)


OUTSIDE_USES = {
    "calls a layer": lambda m, x: m.b(x) + m.b[0](x).sum(1, keepdim=True),
    "calls a forward": lambda m, x: m.b(x) + m.b[2].forward(x[:, :6]),
    "feeds a reader": lambda m, x: m.b(x) + m.b[2](x[:, :6]),
    "reads a weight": lambda m, x: m.b(x) * m.b[2].weight.sum(),
    "reads a width": lambda m, x: m.b(x) / m.b[0].out_features,
    "loops over layers": layer_by_layer,
    "in a rare branch": lambda m, x: m.b(x) if x.sum() < 1e9 else m.b[2](x[:, :6]),
}
# With each pruned layer's width afterwards, which stays if the layer cannot shrink.
MODELS = {
    "dense": (lambda: nn.Sequential(nn.Flatten(), *mlp(72, 8, 6, 3)), {"1": 4, "3": 3}),
    "no biases": (
        lambda: nn.Sequential(
            *(nn.Flatten(), nn.Linear(72, 8, bias=False), nn.Sigmoid(), nn.Linear(8, 3, bias=False))
        ),
        {"1": 4},
    ),
    "convolutions": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 6, 2), nn.PReLU(6), nn.Dropout2d(), nn.Conv2d(6, 4, 2), nn.Softplus()),
            *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)),
        ),
        {"0": 3, "3": 2},
    ),
    "batch norms": (
        lambda: nn.Sequential(
            *(
                nn.Conv2d(2, 6, 3, bias=False),
                nn.BatchNorm2d(6),
                nn.GELU(),
                nn.AdaptiveAvgPool2d(1),
            ),
            *(
                nn.Flatten(),
                nn.Linear(6, 8, bias=False),
                nn.BatchNorm1d(8),
                nn.ELU(),
                nn.Linear(8, 3),
            ),
        ),
        {"0": 3, "5": 4},
    ),
    "view by rows": (
        lambda: convolution(
            lambda m, x: m.out((h := functional.max_pool2d(m.conv(x), 2)).view(h.size(0), -1)), 24
        ),
        {"conv": 3},
    ),
    "spatial mean": (
        lambda: convolution(lambda m, x: m.out(torch.sigmoid(m.conv(x)).mean((-2, -1))), 6),
        {"conv": 3},
    ),
    "two heads": (lambda: dense(two_heads, other=nn.Linear(8, 3)), {"a": 4}),
    "residual": (lambda: dense(residual, block=mlp(8, 6, 8)), {"a": 8, "block.0": 3, "block.2": 8}),
    "fixed view": (
        lambda: convolution(lambda m, x: m.out(m.conv(x).view(-1, 96)), 96),
        {"conv": 6},
    ),
    "across channels": (
        lambda: convolution(lambda m, x: m.out(m.conv(x)).mean((1, 2)), 4),
        {"conv": 6},
    ),
    "softmax": (lambda: dense(lambda m, x: m.out(m.a(x).softmax(1))), {"a": 8}),
    "uses its width": (lambda: dense(lambda m, x: m.out(h := m.a(x)) / h.shape[1]), {"a": 8}),
    "head for training": (lambda: dense(auxiliary, other=nn.Linear(8, 3)), {"a": 4}),
    "optional input": (
        lambda: optional(lambda m, x, e: m.out(m.a(x)) if e is None else m.other(m.a(x)) + e),
        {"a": 4},
    ),
    "optional bypass": (
        lambda: optional(lambda m, x, e: m.out(m.a(x) if e is None else e)),
        {"a": 8},
    ),
    "in place": (lambda: dense(in_place, other=nn.Linear(8, 3)), {"a": 8}),
    "hooked": (hooked, {"a": 8}),
    "tied": (tied, {"a": 8}),
    "frozen reader": (frozen_reader, {"a": 8}),
    "branching": (
        lambda: dense(lambda m, x: m.out(m.b(m.a(x))) if x.sum() < 1e9 else 0, b=mlp(8, 6, 8)),
        {"b.0": 3},
    ),
    **{
        name: (lambda r=run: branching(r), {"b.0": 6, "c.0": 2})
        for name, run in OUTSIDE_USES.items()
    },
    "reads a kept value": (
        lambda: branching(
            lambda m, x: m.b(x) + m.b.hidden.sum(1, keepdim=True),
            Net(remembering, first=nn.Linear(8, 6), second=nn.Linear(6, 8)),
        ),
        {"b.first": 6, "c.0": 2},
    ),
    "counts rows": (
        lambda: branching(lambda m, x: m.b(x.view(len(x), m.b[0].in_features))),
        {"b.0": 3},
    ),
    "traced width": (lambda: dense(lambda m, x: m.out(m.a(x)) / m.out.in_features), {"a": 8}),
    "branch in training": (lambda: dense(branching_in_training, other=nn.Linear(8, 3)), {"a": 4}),
    "hooked transformer": (hooked_transformer, {"1.linear1": 8}),
    "transformer": (
        lambda: nn.Sequential(
            nn.Flatten(1, 2),
            nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
            *(nn.Flatten(), nn.Linear(72, 3)),
        ),
        {"1.linear1": 4},
    ),
}


def images():
    x = torch.randn(64, 2, 6, 6, generator=torch.Generator().manual_seed(0))
    return x, x[:, 0, :3, 0].argmax(1)


def fitted(name):
    torch.manual_seed(0)
    return fit(MODELS[name][0](), images(), factor=0.1, epochs=5)


def silence(layer, units, norm):
    """The reference: these units give their bias alone, or the centre of their batch norm."""

    def constant(module, inputs, output):
        values = module.bias if module.bias is not None else torch.zeros(len(module.weight))
        values = norm.running_mean if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d) else values
        output.movedim(1 if isinstance(module, nn.Conv2d) else -1, -1)[..., units] = values[units]

    layer.register_forward_hook(constant, prepend=True)


@pytest.mark.parametrize("name", MODELS)
def test_the_smaller_model_is_the_dense_one_with_its_weakest_neurons_zeroed(name):
    posterior, widths, x = fitted(name), MODELS[name][1], images()[0]
    for hidden in widths:
        reference = posterior.mean_model()
        ratios = (posterior.mean[f"{hidden}.weight"] / posterior.std[f"{hidden}.weight"]).flatten(1)
        layer, modules = reference.get_submodule(hidden), [*reference.modules(), None]
        weakest = ratios.norm(dim=1).argsort()[: len(ratios) // 2]
        silence(layer, weakest, modules[modules.index(layer) + 1])
        small, _ = posterior.prune(0.5, unit="neurons", names=hidden)
        torch.testing.assert_close(small(x), reference(x), atol=1e-4, rtol=1e-4)
    small, report = posterior.prune(0.5, unit="neurons")
    assert {hidden: len(small.get_submodule(hidden).weight) for hidden in widths} == widths
    assert report.parameters_after == sum(p.numel() for p in small.parameters())
    assert small.train()(x).shape == (64, 3)


@pytest.mark.parametrize("use", ["calls a layer", "loops over layers", "reads a width"])
def test_a_forward_that_cannot_be_followed_needs_data_to_shrink(use):
    def run(m, x):
        if not isinstance(x, torch.Tensor):
            raise TypeError("Give a tensor.")
        return OUTSIDE_USES[use](m, x)

    posterior, x = fit(branching(run), images(), factor=0.1, epochs=1), images()[0]
    blind, _ = posterior.prune(0.5, unit="neurons")
    seen, _ = posterior.prune(0.5, unit="neurons", validation=images())
    assert [len(block[0].weight) for block in (blind.b, blind.c, seen.b, seen.c)] == [6, 4, 6, 2]
    torch.testing.assert_close(seen(x), blind(x))


def test_a_width_is_seen_to_be_read_behind_a_layer_that_cannot_be_followed():
    front = Net(lambda m, x: torch.tensor(x.tolist()))
    scaled = dense(lambda m, x: m.out(m.a(x).relu()) / m.a.out_features)
    posterior = fit(nn.Sequential(front, scaled), images(), factor=0.1, epochs=1)
    assert posterior.prune(0.5, unit="neurons").model[1].a.out_features == 8


@pytest.mark.parametrize("validation", [None, images()], ids=["blind", "with data"])
def test_a_compiled_model_shrinks(validation):
    model = dense(lambda m, x: m.out(m.a(x).relu()))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    posterior = fit(compiled, images(), factor=0.1, epochs=0)
    assert posterior.prune(0.5, unit="neurons", validation=validation).model.a.out_features == 4


@pytest.mark.parametrize("name", ["dense", "convolutions", "residual"])
def test_neurons_that_ignore_their_inputs_go_from_every_layer_at_no_cost(name):
    torch.manual_seed(0)
    model, x = MODELS[name][0]().eval(), images()[0]
    for hidden in MODELS[name][1]:
        model.get_submodule(hidden).weight.data[::2] = 0
    small, _ = fit(model, images(), factor=1, epochs=0).prune(0.5, unit="neurons")
    torch.testing.assert_close(small(x), model(x))


@pytest.mark.parametrize("name", ["no biases", "batch norms", "residual", "convolutions"])
def test_retraining_reaches_the_same_sizes(name):
    posterior = fitted(name)
    at_once = posterior.prune(0.5, unit="neurons").report
    small, report = posterior.prune(0.5, images(), unit="neurons", epochs=4, progress=False)
    assert report.entries == at_once.entries
    assert small.train()(images()[0]).shape == (64, 3)


def test_a_shrunk_model_loads_into_the_narrower_architecture():
    posterior = fit(mlp(4, 40, 20, 3), blobs(), factor=0.05, epochs=150)
    small, report = posterior.prune(0.1, blobs(), unit="neurons", epochs=300, progress=False)
    assert str(small) == str(mlp(4, 4, 2, 3))
    mlp(4, 4, 2, 3).load_state_dict(small.state_dict())
    assert report.after["accuracy"] > 0.9 and "40x4 to 4x4" in str(report)


def test_layers_are_named_where_the_graph_is_unknown_and_the_output_is_never_pruned():
    small, _ = fitted("branching").prune(0.25, unit="neurons", names="a")
    assert small.a.weight.any(1).sum() == 2 and len(small.b[0].weight) == 6
    with pytest.raises(ModelError, match="does not give the output"):
        fitted("dense").prune(0.5, unit="neurons", names="5")
