"""On random models, every fast path gives what the user's own module gives, one sample at a time.

The reference is built afresh and run by plain torch. PRIORWISE_TEST_MODELS sets how many to try.
"""

import collections
import os

import model_parts as parts
import pytest
import torch
from problems import fit
from torch.nn.utils.parametrize import ParametrizationList
from torch.testing import assert_close

import priorwise as pw
from priorwise.data.batches import Batch
from priorwise.models.runners import LoopRunner, RowLoss, choose_runner
from priorwise.models.runners.tape import Tape

MODELS = int(os.environ.get("PRIORWISE_TEST_MODELS", "100"))


def loss(output, y, _=None):
    return (output - y).square().sum(-1)


def assert_near(found, expected, recipe):
    scale = float(expected.abs().max()) + 0.1
    assert_close(found, expected, rtol=0, atol=2e-3 * scale, msg=lambda m: f"{recipe}: {m}")


@torch.no_grad()
def put(model, weights):
    """Gives a model these weights, and its spectral norms their exact singular vectors."""
    for name, weight in weights.items():
        model.get_parameter(name).copy_(weight)
    for layer in model.modules():
        if hasattr(layer, "weight_u"):
            matrix, vectors = layer.weight_orig, (layer.weight_u, layer.weight_v)
        elif isinstance(layer, ParametrizationList) and hasattr(layer[-1], "_u"):
            matrix = layer[0](layer.original) if len(layer) > 1 else layer.original
            vectors = layer[-1]._u, layer[-1]._v
        else:
            continue
        left, _, right = torch.linalg.svd(matrix)
        vectors[0].copy_(left[:, 0])
        vectors[1].copy_(right[0])
    return model


def check_training(recipe):
    """Two steps of the chosen runner and of the loop. Returns the former's name."""
    model, x = recipe.build(), torch.randn(recipe.shape)
    batch, given = Batch((x,), {}, torch.randn(len(x), 2)), x.clone()
    starts = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    weights = {name: p.expand(recipe.samples, *p.shape).clone() for name, p in starts.items()}
    fast, slow = ({name: torch.zeros_like(w) for name, w in weights.items()} for _ in range(2))
    chosen = choose_runner(model, weights, fast, batch, RowLoss(loss, batch, summed=False))
    runners = (chosen, fast), (LoopRunner(model, weights, slow), slow)
    twins = [recipe.build() for _ in range(recipe.samples)]
    for _ in range(2):
        for name, weight in weights.items():
            weight.copy_(starts[name] + 0.05 * torch.randn_like(weight))
        sums = []
        for sample, twin in enumerate(twins):
            put(twin, {name: weight[sample] for name, weight in weights.items()}).zero_grad()
            sums.append(loss(twin(x.clone()), batch.target).sum())
            sums[-1].backward()
        for runner, gradients in runners:
            assert_near(runner.backward(batch, loss), torch.stack(sums).detach(), recipe)
            expected = [twin.get_parameter(name).grad for name in gradients for twin in twins]
            found = torch.cat([gradient.flatten() for gradient in gradients.values()])
            assert_near(found, torch.cat([grad.flatten() for grad in expected]), recipe)
            for gradient in gradients.values():
                gradient.zero_()
    assert torch.equal(x, given)
    assert all(seen.detach().numpy().ndim == 2 for seen in parts.SEEN)  # none of vmap's
    parts.SEEN.clear()
    return type(chosen).__name__


def check_prediction(recipe):
    x, draws = torch.randn(recipe.shape), 4
    data = x, torch.randn(len(x), 2)
    family = pw.families.Gaussian(sigma=0.05)
    options = {"family": family, "factor": 1.0, "epochs": 1, "draws": recipe.samples}
    options |= [{}, {"members": 2}, {}, {"random": "last"}, {}][recipe.seed % 5]
    validation = data if recipe.seed % 3 == 0 else None
    posterior = fit(
        recipe.build(), data, loss=lambda z, y: loss(z, y), validation=validation, **options
    )

    def reference(drawn):
        """With gradients on, so that torch's attention computes as it does in training."""
        twin = recipe.build().eval()
        for name, buffer in drawn.named_buffers():
            if "running" in name:
                twin.get_buffer(name).copy_(buffer)
        for layer, trained in zip(twin.modules(), drawn.modules(), strict=True):
            if isinstance(layer, parts.Counts):
                layer.steps = trained.steps
        return put(twin, dict(drawn.named_parameters()))(x.clone()).detach()

    models = posterior.sample_models(draws)
    singles = [posterior.member(0), posterior.member(1)] if posterior.members else [posterior]
    means = [each.mean_model() for each in singles]
    expected, at_means = (torch.stack([*map(reference, each)]) for each in (models, means))
    assert expected.std(0).max() > 1e-3
    with torch.no_grad():
        for _ in range(2):
            assert_near(posterior.predict(x, mean_weights=True).outputs, at_means, recipe)
        for _ in range(2):
            assert_near(posterior.predict(x, draws).outputs, expected, recipe)
        assert_near(torch.stack([model(x.clone()) for model in means]), at_means, recipe)
        assert_near(torch.stack([model(x.clone()) for model in models]), expected, recipe)
        assert_near(posterior.ensemble_model(draws)(x), expected, recipe)
    parts.SEEN.clear()


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_training_equals_the_users_module():
    taken = collections.Counter()
    for seed in range(MODELS):
        torch.manual_seed(seed)
        taken[check_training(parts.Recipe(seed))] += 1
    print(taken)
    kinds = ("Dense", "StackedDense", "Vmap", "FastLayers", "ChannelsLast")
    assert taken.keys() == {f"{kind}Runner" for kind in kinds}


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_every_way_to_predict_equals_the_users_module(monkeypatch):
    replayed, replay, models = set(), Tape.replay, MODELS // 2
    monkeypatch.setattr(Tape, "replay", lambda *given: replayed.add(seed) or replay(*given))
    for seed in range(models):
        torch.manual_seed(seed)
        check_prediction(parts.Recipe(seed))
    print(f"{len(replayed)} of {models} were replayed")
    assert len(replayed) > models / 2
