"""Language models train and are scored on their collators' labels, as by their own loss."""

import math
import pickle

import pytest
import torch
from language_models import as_rows, bart, bert, counting, gpt, llama, t5, with_lora
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import priorwise as pw
from priorwise.objective.losses import Tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA = counting(24)


def fit(model, data=DATA, epochs=1, **options):
    return pw.fit(model, data, epochs=epochs, seed=0, progress=False, **options)


def own_loss(model, data=DATA):
    return model(**data).loss.item()


@pytest.mark.parametrize(
    "build",
    [gpt, bert, t5, bart, lambda: with_lora(llama())],
    ids=["causal", "masked", "t5", "bart", "causal lora"],
)
def test_scores_are_the_models_own_loss(build):
    loader = DataLoader(as_rows(DATA), 13)
    posterior = fit(build(), loader, lr=0.05, validation=DATA)
    expected = own_loss(posterior.mean_model())
    for data in DATA, loader:
        found = posterior.evaluate(data, mean_weights=True)
        assert found["nll"] == pytest.approx(expected, rel=1e-5)
        assert found["perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)
    found = posterior.predict(loader, mean_weights=True).metrics(DATA["labels"])
    assert found["nll"] == pytest.approx(expected, rel=1e-5)


def test_a_causal_model_learns_the_next_token_and_its_file_remembers_that(tmp_path):
    posterior = fit(gpt(), counting(64, seed=1), 40, lr=0.02)
    assert own_loss(posterior.mean_model()) < 0.5
    found = posterior.evaluate(DATA, 4)
    assert found["accuracy"] > 0.9
    posterior.save(tmp_path / "saved")
    assert pw.load(tmp_path / "saved", gpt()).evaluate(DATA, 4) == pytest.approx(found)
    assert pickle.loads(pickle.dumps(posterior.loss)) == Tokens(shift=True)


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = gpt()

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids, attention_mask=attention_mask).logits


class Homemade(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(12, 12)

    def forward(self, input_ids, attention_mask, labels=None):
        output = {"logits": self.table(input_ids)}
        if labels is not None:
            output["loss"] = nn.functional.cross_entropy(output["logits"][:, :-1].mT, labels[:, 1:])
        return output


def test_the_shift_is_found_in_wrappers_and_unknown_classes_and_never_made_twice():
    def loss(model, data=DATA, **options):
        return fit(model, data, 0, family="gaussian", **options).loss

    assert loss(Logits()) == loss(Homemade()) == Tokens(shift=True)
    tokens = DATA["input_ids"]
    assert loss(gpt(), (tokens[:, :-1], tokens[:, 1:])) == Tokens(shift=False)
    assert loss(gpt(), loss=Tokens(shift=False)) == Tokens(shift=False)
    robust = loss(gpt(), loss=pw.losses.BetaRobust(pw.losses.Categorical(ignore_index=-100), 1.2))
    assert robust.likelihood == Tokens(ignore_index=-100, shift=True)
    assert pw.Variational(gpt()).posterior().loss == Tokens(shift=True)


def test_padding_needs_no_option_in_any_model_with_several_labels_a_row():
    data = DATA["input_ids"], DATA["labels"]
    posterior = fit(nn.Embedding(12, 12), data, family="gaussian")
    logits = posterior.mean_model()(data[0])
    found = posterior.evaluate(data, mean_weights=True, full=True)["nll_per_token"]
    assert found == pytest.approx(nn.functional.cross_entropy(logits.mT, data[1]).item())


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_scoring_holds_a_bounded_number_of_logits(monkeypatch):
    posterior = pw.Variational(gpt(vocab_size=2_000), random="*ln_f*").posterior()
    expected, one_row = posterior.evaluate(DATA, 16), 8 * 2_000
    monkeypatch.setattr("priorwise.models.language._MOST_LOGITS", 6 * one_row)
    monkeypatch.setattr("priorwise.posterior.outputs.MOST_HELD_OUTPUTS", 12 * one_row)
    monkeypatch.setattr("priorwise.models.runners.replay._MOST_STACKED_NUMBERS", {True: one_row})
    with LargestTensor() as largest:
        assert posterior.evaluate(DATA, 16) == pytest.approx(expected, rel=1e-4)
    assert largest.size <= 12 * one_row  # of the 16 * 24 rows that the draws have in all


@pytest.mark.parametrize(("build", "task"), [(llama, "CAUSAL_LM"), (t5, "SEQ_2_SEQ_LM")])
def test_laplace_on_an_adapter_keeps_its_loss_and_adds_doubt(build, task):
    model = with_lora(build().eval(), task, init_lora_weights=False).eval()
    family = pw.families.Linearised(structure="kronecker")
    posterior = pw.laplace(model, counting(4), random="*.q*.lora_*", family=family)
    assert posterior.evaluate(DATA, mean_weights=True)["nll"] == pytest.approx(own_loss(model))
    assert posterior.predict(DATA, 4).model_entropy.max() > 0
