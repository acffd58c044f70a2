"""LoRA's defaults: which layers are adapters, what is random, and the size of their steps."""

import pickle

import peft
import pytest
import torch
import transformers
from language_models import as_rows, counting, gpt, llama, with_lora
from problems import blobs, fit, mlp
from torch import nn

import priorwise as pw
from priorwise.models.inspection.adapters import find_adapters
from priorwise.training.variational.trainer import VariationalTrainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA = blobs(64)
FROZEN = "*.frozen"
A, B = "2.down", "2.up"


class LowRank(nn.Module):
    def __init__(self, frozen, scaling=1.0, between=lambda x: x):
        super().__init__()
        self.frozen, self.scaling, self.between = frozen, scaling, between
        self.up = nn.Parameter(torch.zeros(frozen.out_features, 2))
        self.down = nn.Parameter(torch.randn(2, frozen.in_features) / 8)

    def forward(self, x):
        return self.frozen(x) + self.scaling * self.between(x @ self.down.T) @ self.up.T


def adapted(**options):
    torch.manual_seed(0)
    model = mlp(4, 16, 16, 3).requires_grad_(False)
    model[2] = LowRank(model[2], **options)
    return model


PRETRAINED = {"pretrained": ["0", FROZEN, "4"]}


def random_names(posterior):
    return {name for name, std in posterior.std.items() if std.any()}


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (llama, {"lora_alpha": 2}),
        (gpt, {"lora_alpha": 32, "lora_dropout": 0.5}),
        (lambda: llama().bfloat16(), {"use_rslora": True}),
        (llama, {"use_dora": True}),
    ],
    ids=["plain", "transposed", "bfloat16", "dora"],
)
def test_pefts_adapters_are_found_with_their_scaling(build, options):
    model = with_lora(build(), **options)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer)}
    found = find_adapters(model)
    assert [each.a for each in found] == [f"{name}.lora_A.default.weight" for name in layers]
    for each, layer in zip(found, layers.values(), strict=True):
        size = float(layer.base_layer.weight.float().std()) * each.inputs**0.5
        assert each.unit == pytest.approx(size / layer.scaling["default"] / 2**0.5, rel=0.4)


def test_a_bottleneck_with_an_activation_is_no_adapter():
    assert [each[:2] for each in find_adapters(adapted())] == [(A, B)]
    assert not find_adapters(adapted(between=torch.relu))
    assert not find_adapters(adapted().requires_grad_())


def test_a_starts_as_wide_as_its_prior_and_yet_the_model_is_unchanged():
    model = adapted()
    start = fit(model, DATA, family=None, epochs=0, **PRETRAINED)
    assert random_names(start) == {A}
    torch.testing.assert_close(start.std[A], torch.full((2, 16), 4 / 16**0.5))
    torch.testing.assert_close(start.predict(DATA[0], 1).probs, model(DATA[0]).softmax(1))


def test_an_adapter_that_is_in_use_starts_narrow():
    model = adapted()
    nn.init.normal_(model[2].up)
    assert fit(model, DATA, family=None, epochs=0, **PRETRAINED).std[A].max() < 1e-3


@pytest.mark.parametrize(
    "given", [{"family": "gaussian"}, {"penalty": pw.KL(pw.FanIn())}, {"random": "*"}]
)
def test_what_the_user_gives_is_for_all_the_weights(given):
    posterior = fit(adapted(), DATA, epochs=0, **{"family": None} | given | PRETRAINED)
    assert random_names(posterior) == {A, B}
    assert posterior.record.penalty == "KL(FanIn())"


def test_the_fit_learns_and_its_draws_differ_whatever_the_scaling():
    one, eight = (fit(adapted(scaling=s), DATA, family=None, **PRETRAINED) for s in (1, 8))
    before = nn.functional.cross_entropy(adapted()(DATA[0]), DATA[1])
    assert one.evaluate(DATA)["nll"] < before - 0.01
    first, second = (each.predict(DATA[0], 8).outputs for each in (one, eight))
    assert first.std(0).mean() > 1e-3
    assert (first - second).abs().mean() < 0.1 * (first - adapted()(DATA[0])).abs().mean()


def test_a_saved_posterior_goes_on_under_the_same_objective(tmp_path):
    first = fit(adapted(), DATA, family=None, epochs=1, **PRETRAINED)
    first.save(tmp_path / "saved")
    for start in (first, pw.load(tmp_path / "saved", adapted())):
        second = pw.fit(start, DATA, epochs=1, progress=False, **PRETRAINED)
        assert (second.record.penalty, second.factor) == (first.record.penalty, first.factor)
        assert random_names(second) == {A}


@pytest.mark.parametrize("lr", [None, 1e-4])
def test_the_trainers_first_step_is_as_long_as_fits(lr, tmp_path):
    model, data = with_lora(llama(), init_lora_weights=False), counting(8)
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    fitted = fit(model, data, family=None, pretrained=frozen, epochs=1, lr=lr, schedule="constant")
    bnn = pickle.loads(pickle.dumps(pw.Variational(model, pretrained=frozen)))
    settings = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "max_steps": 1}
    arguments = transformers.TrainingArguments(
        tmp_path, **settings | ({"learning_rate": lr} if lr else {})
    )
    VariationalTrainer(bnn, arguments, train_dataset=as_rows(data)).train()
    assert (set(bnn.random), bnn.factor) == (random_names(fitted), fitted.factor)
    for name, mean in bnn.posterior().mean.items():
        ours, fits = (
            (m - model.get_parameter(name)).abs().max() for m in (mean, fitted.mean[name])
        )
        assert 0.85 < ours / fits < 1.15
