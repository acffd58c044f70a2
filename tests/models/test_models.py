"""Every kind of module runs unchanged, trains, and is left as it was."""

import copy
import threading

import pytest
import torch
from problems import fit, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import priorwise as pw
from priorwise.data.batches import Batch
from priorwise.errors import DataError, ModelError, ObjectiveError
from priorwise.models.inspection.fan_in import fan_in_priors
from priorwise.models.runners import LoopRunner, choose_runner


class Wrapped(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def lstm():
    def forward(m, x):
        m.rnn.flatten_parameters()
        return m.head(m.rnn(x)[0][:, -1])

    return Wrapped(forward, rnn=nn.LSTM(4, 8, 2, batch_first=True), head=nn.Linear(8, 2))


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    return Wrapped(lambda m, x: m.head(m.encoder(x).mean(1)), encoder=encoder, head=nn.Linear(4, 2))


def tied():
    first, second = nn.Linear(12, 12), nn.Linear(12, 12)
    second.weight = first.weight
    return nn.Sequential(nn.Flatten(), first, nn.Tanh(), second, nn.Linear(12, 2))


def shared_module():
    layer = nn.Linear(12, 12)
    return nn.Sequential(nn.Flatten(), layer, nn.Tanh(), layer, nn.Linear(12, 2))


def embedding():
    def forward(m, x):
        return m.table((x.flatten(1) > 0) + 2 * torch.arange(12)).sum(1)

    return Wrapped(forward, table=nn.Embedding(24, 2, sparse=True))


def head(*layers, width):
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width, 2))


MODELS = {
    "lstm": lstm,
    "transformer": transformer,
    "tied": tied,
    "shared module": shared_module,
    "sparse embedding": embedding,
    "batch norm": lambda: head(nn.Conv1d(3, 5, 1), nn.BatchNorm1d(5), nn.ReLU(), width=20),
    "1x3 convolution": lambda: head(nn.Unflatten(1, (1, 3)), nn.Conv2d(1, 2, (1, 3)), width=12),
    "bare parameter": lambda: Wrapped(
        lambda m, x: x.flatten(1) @ m.w, w=nn.Parameter(torch.randn(12, 2) / 9)
    ),
    "in place": lambda: head(
        nn.LeakyReLU(0.5, inplace=True), nn.Dropout(0.1, inplace=True), width=12
    ),
    "weight norm": lambda: head(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), width=12),
    "checkpointed": lambda: Wrapped(
        lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=False),
        a=nn.Linear(4, 4),
        b=head(width=12),
    ),
    "branching": lambda: Wrapped(lambda m, x: m.a(x) if x.sum() > -1e9 else 0, a=head(width=12)),
}


@pytest.fixture
def sequences():
    torch.manual_seed(0)
    x = torch.randn(128, 3, 4)
    return x, (x[:, :, 0].sum(1) > 0).long()


@pytest.mark.parametrize("samples", [2, 8], ids=["looped", "batched where possible"])
@pytest.mark.parametrize("name", MODELS)
def test_with_no_spread_predictions_are_the_models_own(name, samples, sequences):
    model = MODELS[name]()
    model(sequences[0].clone())  # moves any running statistics off their defaults
    posterior = fit(model, sequences, family=pw.families.Gaussian(sigma=1e-9), epochs=0)
    expected = model.eval()(sequences[0].clone()).softmax(1).detach()
    torch.testing.assert_close(posterior.predict(sequences[0], samples).probs, expected)
    assert list(posterior.mean) == [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_and_the_original_is_untouched(name, sequences):
    model, x = MODELS[name](), sequences[0].clone()
    before = copy.deepcopy(model.state_dict())
    posterior = fit(model, sequences, epochs=50, batch_size=32, draws=2)
    assert posterior.evaluate(sequences)["accuracy"] > 0.8
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model.training
    assert torch.equal(sequences[0], x)


def test_batch_norm_statistics_belong_to_the_posterior(sequences):
    model = head(nn.BatchNorm1d(3), width=12).eval()
    posterior = fit(model, (sequences[0] + 5, sequences[1]), epochs=60)
    assert posterior.mean_model()[0].running_mean == pytest.approx([5, 5, 5], abs=0.2)
    assert not model[0].running_mean.any()
    assert not model.training


def test_a_layer_that_the_user_put_in_eval_mode_stays_in_it(sequences):
    model = head(nn.BatchNorm1d(3).eval(), width=12)
    assert not fit(model, sequences, epochs=3).mean_model()[0].running_mean.any()


def test_frozen_parameters_stay_and_unused_ones_do_no_harm(sequences):
    body = nn.Sequential(nn.Flatten(), *mlp(12, 64, 8, 2))
    body[1].requires_grad_(False)
    model = Wrapped(lambda m, x: m.body(x), body=body, spare=nn.Linear(300, 300))
    posterior = fit(model, sequences, epochs=150, batch_size=16)
    assert "body.1.weight" not in posterior.mean
    assert torch.equal(posterior.mean_model().body[1].weight, body[1].weight)
    assert fit(model, sequences, epochs=0).factor == fit(body, sequences, epochs=0).factor
    assert posterior.evaluate(sequences)["accuracy"] > 0.85
    assert posterior.std["spare.weight"].median() == pytest.approx(300**-0.5, rel=0.5)


def test_several_inputs(sequences):
    x, y = sequences
    model = nn.Bilinear(4, 4, 2)
    posterior = fit(model, (x[:, 0], x[:, 1], y), epochs=2)
    by_name = posterior.predict({"input2": x[:, 1], "input1": x[:, 0]})
    assert torch.equal(posterior.predict((x[:, 0], x[:, 1])).probs, by_name.probs)


def test_the_fan_in_prior_knows_each_layer():
    layers = {
        "dense": nn.Linear(25, 3),
        "conv": nn.Conv2d(8, 6, (1, 3), groups=2),
        "up": nn.ConvTranspose2d(9, 5, 4, stride=2),
        "table": nn.Embedding(50, 7),
        "attention": nn.MultiheadAttention(16, 2),
        "norm": nn.LayerNorm((3, 4)),
    }
    priors = fan_in_priors(nn.ModuleDict(layers))
    variances = {"dense.weight": 1 / 25, "conv.weight": 1 / 12, "up.weight": 1 / 36}
    variances |= {"attention.in_proj_weight": 1 / 16, "attention.out_proj.weight": 1 / 16}
    for name, variance in (
        variances | {"table.weight": 1, "dense.bias": 1, "norm.bias": 1}
    ).items():
        assert priors[name] == pytest.approx((0, variance**0.5))
    assert priors["norm.weight"] == (1, 0.5)


def escaping():
    layer = head(width=12)
    return Wrapped(lambda m, x: layer(x), layer=layer)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: len, "must be a torch.nn.Module"),
        (nn.Flatten, "no trainable parameter"),
        (lambda: nn.LazyLinear(2), "lazy layers"),
        (lambda: head(width=12).half(), "float16"),
        (escaping, "still uses the original's 'layer.1.weight'"),
        (lambda: Wrapped(lambda m, x: m.a(x).detach(), a=head(width=12)), "does not depend"),
        (lambda: Wrapped(lambda m, x: m.a(x), a=head(width=12), lock=threading.Lock()), "copied"),
        (lambda: nn.Sequential(head(width=12), nn.Softmax(1)), "softmax"),
    ],
)
def test_a_model_that_cannot_train_is_refused(build, message, sequences):
    with pytest.raises(ModelError, match=message):
        fit(build(), sequences)


def hooked():
    model = mlp(4, 5, 3)
    model[1].register_forward_hook(lambda module, inputs, output: output.flip(-1))
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(4, 3, bias=False),
        lambda: nn.Sequential(nn.Tanh(), nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 3)),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Softmax(1), nn.Linear(4, 3)),
        lambda: nn.Sequential(*[nn.Linear(4, 4), nn.GELU()] * 2),
        hooked,
    ],
)
def test_batched_samples_give_the_loops_outputs(build):
    model, x = build(), torch.randn(6, 4)
    weights = {name: torch.randn(5, *p.shape) for name, p in model.named_parameters()}
    batch, output_fn = Batch((x,), {}), lambda output, _: output
    looped = LoopRunner(model, weights).outputs(batch, output_fn)
    runner = choose_runner(model, weights, None, batch, output_fn)
    assert len(runner.replicas()) == (5 if build is hooked else 1)  # a hook must see each sample
    torch.testing.assert_close(runner.outputs(batch, output_fn), looped)


@pytest.mark.parametrize(
    "choices", [{}, {"family": pw.Particles(3)}], ids=["gaussian", "particles"]
)
def test_a_padding_row_gets_no_noise(choices):
    torch.manual_seed(0)
    x = torch.randint(1, 20, (400, 6)) * (torch.rand(400, 6) < 0.5)
    y = torch.cat([torch.zeros(1), torch.randn(19) / 2])[x].sum(1) + 0.1 * torch.randn(400)
    parts = {"table": nn.Embedding(20, 4, padding_idx=0), "head": nn.Linear(4, 1)}
    model = Wrapped(lambda m, x: m.head(m.table(x).sum(1)), **parts)
    posterior = fit(model, (x, y), epochs=400, **choices)
    assert not posterior.sample(4)["table.weight"][:, 0].any()
    assert posterior.evaluate((x, y))["rmse"] < 0.15


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_model_trains_like_its_source(sequences):
    model = nn.Sequential(nn.Flatten(), *mlp(12, 8, 2))
    scripted, plain = (fit(own, sequences, epochs=20) for own in (torch.jit.script(model), model))
    torch.testing.assert_close(
        scripted.predict(sequences[0]).probs, plain.predict(sequences[0]).probs
    )


def test_reentrant_checkpoints_hide_no_layer(sequences):
    def forward(m, x):
        return checkpoint(m.body[2:], m.body[:2](x.flatten(1)), use_reentrant=True)

    body = mlp(12, 8, 2)
    hidden = fit(Wrapped(forward, body=body), sequences, epochs=0)
    assert hidden.factor == fit(nn.Sequential(nn.Flatten(), body), sequences, epochs=0).factor < 1


@pytest.mark.parametrize(
    "context", [lambda: torch.autocast("cpu"), torch.inference_mode, torch.no_grad]
)
def test_a_callers_context_changes_nothing(context, sequences):
    model = nn.Sequential(nn.Flatten(), *mlp(12, 8, 2))
    expected = fit(model, sequences, epochs=5).predict(sequences[0], 300).outputs
    with context():
        assert torch.equal(
            fit(model, sequences, epochs=5).predict(sequences[0], 300).outputs, expected
        )


@pytest.mark.parametrize(
    "finish",
    [
        lambda z: {"logits": z},
        lambda z: (z,),
        torch.squeeze,
        lambda z: z - torch.tensor([0, 0, torch.inf]),
    ],
    ids=["dict", "tuple", "squeezed", "masked"],
)
def test_forms_of_output(finish, sequences):
    model = Wrapped(lambda m, x: finish(m.a(x.flatten(1))), a=nn.Linear(12, 3))
    posterior = fit(model, sequences, epochs=60)
    assert posterior.evaluate(sequences)["accuracy"] > 0.9
    assert posterior.predict(sequences[0][:1]).probs.shape == (1, 3)


def test_a_frozen_embedding_is_not_renormalised_in_the_users_model():
    table = nn.Embedding.from_pretrained(torch.full((5, 4), 3.0), max_norm=1.0)
    fit(nn.Sequential(table, nn.Linear(4, 2)), (torch.arange(5), torch.arange(5) % 2), epochs=1)
    assert (table.weight == 3).all()


def test_a_data_set_of_inputs_alone_loses_none_of_them():
    x, offset = torch.randn(30, 1), torch.randn(30, 1) + 10
    model = pw.Model(lambda x, offset=0, *, w: w * x + offset, w=1.0)
    posterior = fit(model, (x, offset, x + offset + torch.randn(30, 1)), epochs=5)
    for data in (TensorDataset(x, offset), TensorDataset(x, offset, x)):
        assert torch.equal(posterior.predict(data).mean, posterior.predict((x, offset)).mean)


def test_columns_in_another_order_are_refused():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(torch.randn(20, 3).numpy(), columns=["a", "b", "y"])
    posterior = fit(nn.Linear(2, 1), (frame[["a", "b"]], frame["y"]), epochs=1)
    assert posterior.predict(frame[["a", "b"]]).mean.shape == (20,)
    with pytest.raises(DataError, match="same order"):
        posterior.predict(frame[["b", "a"]])


def test_a_loss_with_parameters_that_would_not_train_is_refused(sequences):
    with pytest.raises(ObjectiveError, match="parameters of its own"):
        fit(head(width=12), sequences, loss=nn.Bilinear(2, 1, 1))
