"""Fine-tuning, on small models of the classes that users load."""

import copy
import functools

import peft
import pytest
import safetensors
import safetensors.torch
import torch
import transformers
from problems import LinearProblem, blobs, fit, flat, mlp
from torch import nn
from torch.distributions import Normal, kl_divergence

import priorwise as pw
from priorwise.data.batches import Batch
from priorwise.data.sources import as_source
from priorwise.engine.groups import group_parameters
from priorwise.engine.update.fused import can_fuse
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.info import inspect_model
from priorwise.models.replica import trainable
from priorwise.objective.block import Block
from priorwise.objective.families import Gaussian


def sentences(rows, seed):
    """The label is whether most of five tokens come from the upper half of the vocabulary."""
    tokens = torch.randint(2, 42, (rows, 6), generator=torch.Generator().manual_seed(seed))
    tokens[:, 0] = 1
    labels = ((tokens >= 22).sum(1) > 2).long()
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def images(rows, seed):
    """The label is the brightest channel."""
    labels = torch.arange(rows) % 3
    noise = torch.randn(rows, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return {"pixel_values": noise + torch.eye(3)[labels, :, None, None], "labels": labels}


def inputs(data):
    return {key: values for key, values in data.items() if key != "labels"}


DATA = {"distilbert": sentences, "resnet": images}


@functools.cache
def _pretrained(name):
    torch.manual_seed(0)
    if name == "distilbert":
        sizes = {"vocab_size": 42, "dim": 32, "hidden_dim": 32, "max_position_embeddings": 6}
        config = transformers.DistilBertConfig(n_layers=1, n_heads=2, **sizes)
        model = transformers.DistilBertForSequenceClassification(config)
    else:
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
        config = transformers.ResNetConfig(layer_type="basic", num_labels=3, **sizes)
        model = transformers.ResNetForImageClassification(config)
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for seed in range(60):
        optimiser.zero_grad()
        model(**DATA[name](32, seed)).loss.backward()
        optimiser.step()
    return model.eval()


def pretrained(name):
    return copy.deepcopy(_pretrained(name))


def with_new_head(name):
    model = pretrained(name)
    torch.manual_seed(1)
    for key, module in model.named_modules():
        if "classifier" in key and isinstance(module, nn.Linear):
            module.reset_parameters()
    return model


def accuracy(posterior, data):
    probs = posterior.predict(inputs(data), 4).probs
    return (probs.argmax(1) == data["labels"]).float().mean()


@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize(
    "options",
    [{}, {"members": 2}, {"family": pw.Particles(2)}],
    ids=["one", "members", "particles"],
)
def test_the_start_keeps_the_models_behaviour(name, options):
    model, data = pretrained(name), DATA[name](200, 100)
    start = fit(model, data, pretrained=True, epochs=0, **options)
    original = model(**inputs(data)).logits.softmax(1)
    for seed in range(2):
        probs = start.predict(inputs(data), 1, seed=seed).probs
        assert (probs.argmax(1) == original.argmax(1)).float().mean() >= 0.95
        assert 0 < (probs - original).abs().mean() < 0.01


@pytest.mark.parametrize("name", DATA)
def test_defaults_learn_a_head_and_only_adjust_the_body(name):
    model = with_new_head(name)
    posterior = fit(model, DATA[name](96, 100), pretrained=name)
    assert accuracy(posterior, DATA[name](200, 101)) > 0.9
    body = {n: w for n, w in model.named_parameters() if n.startswith(name)}
    moved = flat({n: posterior.mean[n] - w for n, w in body.items()})
    assert 0 < moved.norm() < 0.1 * flat(body).norm()
    assert not model.training


def test_a_model_in_eval_mode_trains_in_training_mode():
    model, data = pretrained("resnet"), images(32, 100)
    data["pixel_values"] += 5
    tuned = fit(model, data, pretrained=True, epochs=1).mean_model()
    key = "resnet.embedder.embedder.normalization.running_mean"
    assert not torch.equal(tuned.get_buffer(key), model.get_buffer(key))


def test_lora_trains_and_saves_only_its_adapters_and_head(tmp_path):
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"])
    model = peft.get_peft_model(with_new_head("distilbert"), config)
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    posterior = fit(model, sentences(96, 100), pretrained=frozen, random="*.lora_*")
    test = sentences(200, 101)
    assert accuracy(posterior, test) > 0.9
    assert set(posterior.mean) == set(trainable(model))
    assert all(std.any() == ("lora_" in name) for name, std in posterior.std.items())
    posterior.save(tmp_path / "lora")
    stored = safetensors.torch.load_file(tmp_path / "lora")
    assert not any(key.endswith(tuple(frozen)) for key in stored)
    assert accuracy(pw.load(tmp_path / "lora", model), test) == accuracy(posterior, test)


def test_the_last_layer_alone_gets_real_uncertainty():
    model, data = with_new_head("distilbert"), sentences(96, 100)
    posterior = fit(model, data, pretrained="distilbert", random="last")
    assert {name for name, std in posterior.std.items() if std.any()} == {
        "classifier.weight",
        "classifier.bias",
    }
    assert posterior.factor == pytest.approx(0.1 * 96 / 66, rel=0.05)
    assert posterior.std["classifier.weight"].median() > 0.01
    assert not torch.equal(posterior.mean["pre_classifier.bias"], model.pre_classifier.bias)
    assert accuracy(posterior, sentences(200, 101)) > 0.9


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(8, 3), nn.Linear(4, 8)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def test_last_means_nearest_the_output():
    posterior = fit(HeadFirst(), blobs(), random="last", epochs=0)
    assert {n for n, std in posterior.std.items() if std.any()} == {"head.weight", "head.bias"}


def test_a_family_for_points_alone_is_refused():
    model, settings = mlp(4, 8, 3), {"random": "2", "epochs": 0}
    with pytest.raises(pw.errors.ObjectiveError, match="'0' would have no effect"):
        fit(model, blobs(), family={"0": "laplace"}, **settings)
    for family in ({"0": "dirac"}, {"2": "full", "*": "laplace"}):
        assert not fit(model, blobs(), family=family, **settings).std["0.weight"].any()


class TwoHeads(HeadFirst):
    def __init__(self):
        super().__init__()
        self.scale = nn.Linear(8, 3)

    def forward(self, x):
        return super().forward(x), self.scale(self.body(x).tanh()).exp()


def random_parameters(model, random, batch):
    data = batch and as_source((*batch.args, batch.target), torch.empty(0), "the data")
    return inspect_model(model, data, random=random).random


def test_last_is_found_from_several_outputs():
    batch = Batch((torch.randn(5, 4),), {}, torch.randn(5, 3))
    assert random_parameters(TwoHeads(), "last", batch) == {"head.weight", "head.bias"}


@pytest.mark.parametrize("batch", [None, Batch((torch.arange(5),), {}, torch.arange(5))])
def test_last_is_a_whole_layer_when_tied_or_normalised(batch):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    normalised = copy.deepcopy(model)
    model[2].weight = model[0].weight
    assert random_parameters(model, "last", batch) == {"0.weight", "2.bias"}
    head = nn.utils.parametrizations.weight_norm(normalised[2])
    wanted = {f"2.{name}" for name in trainable(head)}
    assert random_parameters(normalised, "last", batch) == wanted


@pytest.mark.parametrize("bias", [True, False])
def test_last_is_not_the_table_just_before_it(bias):
    model = nn.Sequential(nn.EmbeddingBag(5, 4), nn.Linear(4, 2, bias=bias))
    batch = Batch((torch.randint(5, (3, 6)),), {}, torch.arange(3))
    assert random_parameters(model, "last", batch) == set(trainable(model)) - {"0.weight"}


def test_particles_share_what_is_not_random():
    posterior = fit(mlp(4, 8, 3), blobs(), family=pw.Particles(3), random="last", epochs=30)
    draws = posterior.sample(3, seed=0)
    assert (draws["0.weight"] == draws["0.weight"][0]).all()
    assert (draws["2.weight"].std(0) > 0).all()


def test_a_learned_noise_keeps_up_with_a_short_fit():
    model, x = mlp(4, 16, 1), torch.randn(320, 4)
    y = model(x).detach() + 0.01 * torch.randn(320, 1)
    prediction = fit(model, (x, y), pretrained=True).predict(x)
    assert 0.005 < prediction.noise_std.mean() < 0.03


def test_a_small_lr_does_not_freeze_the_learned_noise():
    model, x = mlp(4, 32, 32, 1), torch.randn(320, 4)
    y = model(x).detach() + 0.03 + 0.01 * torch.randn(320, 1)
    prediction = fit(model, (x, y), pretrained=True, family="dirac", lr=1e-4).predict(x)
    error = (prediction.mean - y).square().mean().sqrt()
    assert prediction.noise_std.mean() == pytest.approx(error, rel=0.25)


@pytest.mark.parametrize(("offset", "scale"), [(4, 0.5), (1000, 50)])
def test_a_new_head_reaches_targets_far_from_zero(offset, scale):
    x, body = torch.randn(320, 4), mlp(4, 32, 32)
    model = nn.Sequential(body, nn.LayerNorm(32), nn.Linear(32, 1))
    y = offset + scale * x[:, :1]
    prediction = fit(model, (x, y), pretrained="0").predict(x)
    assert (prediction.mean - y).square().mean().sqrt() < 0.5 * scale


def test_the_prior_gives_the_conjugate_posterior():
    problem = LinearProblem(rows=20, prior_sd=0.2)
    centre = flat(dict(problem.model.named_parameters())).detach()
    problem.mean = problem.mean + problem.covariance @ centre / 0.2**2
    posterior = problem.fit(
        penalty=pw.KL(pw.priors.Pretrained(problem.model, scale=0.2)), epochs=600
    )
    assert problem.mean_error(posterior) < 0.1
    assert problem.sd_error(posterior) < 0.1


def test_the_prior_is_relative_to_the_weights_size():
    layer = nn.Linear(4, 3, bias=False)
    layer.weight.data = torch.tensor([[0.0], [0.5], [-0.5]]) * torch.ones(4)
    q = Block(Gaussian(), inspect_model(layer).sites, torch.randn(12), torch.rand(12) + 0.1)
    wanted = kl_divergence(Normal(q.mu, q.sigma), Normal(layer.weight.flatten(), 0.035)).sum()
    for weights in (layer, layer.state_dict()):
        found = pw.KL(pw.priors.Pretrained(weights, gain=2)).value(q)
        assert torch.allclose(found, wanted)


@pytest.mark.parametrize(
    "divergence", [pw.KL, pw.Jeffreys, pw.Wasserstein, functools.partial(pw.Renyi, alpha=0.5)]
)
def test_any_divergence_is_fused_and_copies_nothing(divergence):
    model = mlp(4, 8, 3)
    penalty = divergence(pw.priors.Pretrained(model))
    info = inspect_model(model)
    (group,) = group_parameters(info, info.sites, penalty, None)
    assert can_fuse(group)
    for form, weight in zip(group.forms, model.parameters(), strict=True):
        large = [v for v in form.values.values() if torch.as_tensor(v).numel() > 1]
        assert [value.data_ptr() for value in large] == [weight.data_ptr()]


def test_each_parameter_gets_its_own_default():
    model = mlp(4, 8, 3)
    info = inspect_model(model, pretrained="0")
    groups = group_parameters(info, info.sites, None, None)
    assert {repr(group.penalty): [site.name for site in group.sites] for group in groups} == {
        "KL(Pretrained())": ["0.weight", "0.bias"],
        "KL(FanIn())": ["2.weight", "2.bias"],
    }


def test_files_hold_no_prior_but_the_mark(tmp_path):
    model = mlp(4, 64, 3)
    posterior = fit(model, blobs(), pretrained=True, epochs=1)
    posterior.save(tmp_path / "new")
    tensors = safetensors.torch.load_file(tmp_path / "new")
    assert sum(map(torch.numel, tensors.values())) == 2 * len(flat(posterior.mean))
    assert all(site.pretrained for site in pw.load(tmp_path / "new", model).blocks[0].sites)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random": "head"}, "matches no trainable"),
        ({"random": True}, "random takes a name pattern"),
        ({"random": "last", "penalty": "mu**2 + sigma**2 - log(sigma)"}, "'0.weight' is a point"),
        ({"penalty": pw.KL(pw.priors.Pretrained({"0.weight": torch.ones(2)}))}, "hold no finite"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ObjectiveError, match=message):
        fit(mlp(4, 8, 3), blobs(), epochs=0, **options)
