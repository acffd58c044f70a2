"""Telling pretrained parameters from fresh ones."""

import math
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import mlp
from torch import nn

from priorwise.errors import ObjectiveError
from priorwise.models.inspection.pretrained import Pretraining, detect_pretrained


def sinusoids(weight):
    rates = 1e-4 ** torch.linspace(0, 1, weight.shape[1] // 2)
    angles = torch.arange(len(weight))[:, None] * rates
    weight[:, : 2 * len(rates)] = torch.cat([angles.sin(), angles.cos()], 1)
    weight[:, 2 * len(rates) :] = 0


def repeated(weight):
    weight.copy_(torch.randn_like(weight)[torch.arange(len(weight)) // 4])


def mirrored(weight):
    signs = 1 - 2 * (torch.arange(weight.shape[1]) % 2)
    weight.copy_(torch.randn_like(weight)[:, torch.arange(weight.shape[1]) // 2] * signs)


SCHEMES = {
    "torch": lambda weight: None,
    "kaiming": nn.init.kaiming_normal_,
    "xavier": nn.init.xavier_uniform_,
    "orthogonal": nn.init.orthogonal_,
    "truncated": partial(nn.init.trunc_normal_, std=0.02, a=-0.04, b=0.04),
    "positive": nn.init.uniform_,
    "sparse": partial(nn.init.sparse_, sparsity=0.6),
    "zeros": nn.init.zeros_,
    "ones": nn.init.ones_,
    "identity": nn.init.eye_,
    "near identity": lambda weight: nn.init.eye_(weight).add_(0.01 * torch.randn_like(weight)),
    "heavy": lambda weight: weight.cauchy_(),
    "scaled rows": lambda weight: weight.normal_().mul_(torch.randn(len(weight), 1).exp()),
    "sinusoids": sinusoids,
    "repeated": repeated,
    "mirrored": mirrored,
}


@torch.no_grad()
def trained(module):
    """Adds to each matrix what training does, a sum of a few outer products."""
    for weight in module.parameters():
        rows, columns = len(weight), weight[0].numel()
        change = (torch.randn(rows, 4) @ torch.randn(4, columns)).view_as(weight)
        weight += change * 0.5 / math.sqrt(max(columns, 100))
    return module


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=3, deadline=None, derandomize=True)
@given(widths=st.lists(st.sampled_from([2, 9, 64, 300]), min_size=9, max_size=9))
def test_no_initialisation_is_taken_for_training(scheme, widths):
    model = mlp(*widths, 200, 200)
    with torch.no_grad():
        for layer in model[::2]:
            SCHEMES[scheme](layer.weight)
    assert detect_pretrained(model) == Pretraining()
    assert detect_pretrained(model.bfloat16()) == Pretraining()


FRESH = {
    "transformer": lambda: nn.Transformer(64, 4, 1, 1, 128, batch_first=True),
    "lstm": lambda: nn.LSTM(64, 64, 4),
    "gpt2": lambda: transformers.GPT2Model(
        transformers.GPT2Config(vocab_size=300, n_embd=64, n_layer=2, n_head=2)
    ),
    "distilbert with sinusoids": lambda: transformers.DistilBertModel(
        transformers.DistilBertConfig(
            vocab_size=300, dim=96, n_layers=2, hidden_dim=64, sinusoidal_pos_embds=True
        )
    ),
    "resnet": lambda: transformers.ResNetModel(
        transformers.ResNetConfig(hidden_sizes=[64, 128], depths=[2, 2])
    ),
}


@pytest.mark.parametrize("name", FRESH)
def test_new_models_are_fresh(name):
    torch.manual_seed(0)
    assert detect_pretrained(FRESH[name]()) == Pretraining()


def test_real_training_is_recognised_but_not_a_new_head():
    body, x = mlp(*[48] * 9), torch.randn(64, 48)
    optimiser = torch.optim.Adam(body.parameters(), 2e-2)
    for _ in range(60):
        optimiser.zero_grad()
        (body(x) - x.roll(1, 1)).square().mean().backward()
        optimiser.step()
    model = nn.Sequential(body, nn.LayerNorm(48), nn.Linear(48, 10))
    assert detect_pretrained(model) == ({f"0.{name}" for name, _ in body.named_parameters()}, True)


@pytest.mark.parametrize(
    "head", [partial(nn.Linear, 64, 1), partial(nn.Conv2d, 64, 1, 1)], ids=["dense", "conv"]
)
def test_a_new_head_with_one_output_is_fresh(head):
    model = nn.Sequential(trained(mlp(*[64] * 9)), head())
    assert detect_pretrained(model) == ({f"0.{name}" for name in model[0].state_dict()}, True)


def test_a_norm_is_pretrained_once_it_has_moved():
    model = nn.Sequential(trained(mlp(*[64] * 9)), trained(nn.LayerNorm(64)), nn.LayerNorm(64))
    found = detect_pretrained(model).pretrained
    assert {"1.weight", "1.bias"} <= found
    assert not {"2.weight", "2.bias"} & found


def test_small_networks_are_simply_refitted():
    assert detect_pretrained(trained(mlp(784, 200, 100, 10))) == Pretraining()
    assert detect_pretrained(trained(mlp(784, 1200, 100, 10))).fine_tuning


def test_word_vectors_alone_leave_the_network_to_be_learned():
    torch.manual_seed(0)
    model = nn.Sequential(trained(nn.Embedding(20_000, 50)), nn.Linear(50, 20), nn.Linear(20, 2))
    model[0].weight.data += torch.randn(20_000, 3) @ torch.randn(3, 50)
    assert detect_pretrained(model) == ({"0.weight"}, False)


def test_several_tables_leave_the_network_to_be_learned():
    tables = nn.ModuleList(nn.Embedding(5_000, 100).requires_grad_(False) for _ in range(2))
    for table in tables:
        table.weight += torch.randn(5_000, 3) @ torch.randn(3, 100)
    model = nn.Sequential(tables, nn.LSTM(100, 32), nn.Linear(32, 2))
    assert detect_pretrained(model) == ({"0.0.weight", "0.1.weight"}, False)
    assert detect_pretrained(tables).fine_tuning


def _fixed_matrices():
    steps = torch.arange(200.0)
    offsets, angles = steps[:, None] - steps, steps[:, None] * (steps + 1) / 300
    waves = torch.empty(200, 64)
    sinusoids(waves)
    groups = torch.randint(4, (200,), generator=torch.Generator().manual_seed(0))
    links = torch.rand(200, 200, generator=torch.Generator().manual_seed(1))
    return {
        "causal mask": torch.ones(200, 200).tril(),
        "distances": -offsets.abs(),
        "offsets": offsets,
        "graph": (links < 0.05 + 0.5 * (groups[:, None] == groups)).float(),
        "wavelets": angles.cos() * (-angles / 10).exp(),
        "sinusoids by column": waves.T,
    }


@pytest.mark.parametrize("name", _fixed_matrices())
def test_fixed_matrices_do_not_make_a_model_pretrained(name):
    fixed = [nn.Parameter(_fixed_matrices()[name], requires_grad=False) for _ in range(2)]
    assert (
        detect_pretrained(nn.Sequential(nn.ParameterList(fixed), mlp(*[16] * 9))) == Pretraining()
    )


def test_the_user_has_the_last_word():
    model = mlp(8, 8, 8, 2)
    model[0].requires_grad_(False)
    assert detect_pretrained(model, True) == (set(model.state_dict()), True)
    assert detect_pretrained(model, ["0", "2.w*"]) == ({"0.weight", "0.bias", "2.weight"}, True)
    assert detect_pretrained(model, "4") == ({"4.weight", "4.bias"}, False)
    assert detect_pretrained(trained(mlp(*[64] * 9)), False) == Pretraining()


@pytest.mark.parametrize(
    ("given", "message"), [("encoder", "matches no"), (1, "name pattern"), ([], "name pattern")]
)
def test_bad_overrides_are_refused(given, message):
    with pytest.raises(ObjectiveError, match=message):
        detect_pretrained(mlp(2, 2), given)
