"""Small Hugging Face models with frozen parts, from the fit to the file and back."""

import pytest
import safetensors.torch
import torch
from problems import fit
from torch.testing import assert_close

import priorwise as pw

transformers = pytest.importorskip("transformers")


def distilbert(random):
    config = transformers.DistilBertConfig(
        vocab_size=30, dim=16, n_layers=2, n_heads=2, hidden_dim=32, max_position_embeddings=8
    )
    model = transformers.DistilBertForSequenceClassification(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in random))
    return model


def lora(dtype):
    peft = pytest.importorskip("peft")
    targets = ["layer.1.attention.q_lin", "layer.1.attention.v_lin"]
    config = peft.LoraConfig(r=2, target_modules=targets, task_type="SEQ_CLS")
    return peft.get_peft_model(distilbert([]).to(dtype), config)


def llama():
    config = transformers.LlamaConfig(
        vocab_size=30,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=0,
    )
    model = transformers.LlamaForSequenceClassification(config).requires_grad_(False)
    model.model.layers[1].requires_grad_(True)
    return model


MODELS = {
    "last layer": lambda: distilbert(["classifier"]),
    "top block": lambda: distilbert(["layer.1", "classifier"]),
    "bfloat16": lambda: distilbert(["layer.1", "classifier"]).bfloat16(),
    "lora": lambda: lora(torch.float32),
    "lora on bfloat16": lambda: lora(torch.bfloat16),
    "decoder": llama,
}


def build(name):
    torch.manual_seed(0)
    return MODELS[name]()


@pytest.mark.parametrize("name", MODELS)
def test_frozen_parts_are_shared_unsaved_and_run_once(name, tmp_path):
    model, calls = build(name), []
    first = next(m for n, m in model.named_modules() if n.endswith(("layer.0", "layers.0")))
    first.register_forward_hook(lambda *_: calls.append(None))
    mask = (torch.arange(6) < torch.randint(3, 7, (10, 1))).long()
    ids, labels = torch.randint(1, 30, (10, 6)) * mask, torch.arange(10) % 2
    x = transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask})
    posterior = fit(model, {**x, "labels": labels}, epochs=2, factor=1.0, init_sigma=0.05)

    calls.clear()
    prediction = posterior.predict(x, 6)
    assert len(calls) == 1
    assert prediction.outputs.dtype == torch.float32
    assert prediction.model_std.min() > 0
    with torch.no_grad():
        whole = posterior.ensemble_model(6)(**x).float()
    assert_close(prediction.outputs, whole, rtol=0, atol=0.02 if "bfloat16" in name else 1e-5)
    labelled = transformers.BatchEncoding({**x, "labels": labels})
    assert posterior.evaluate(labelled, 6) == pytest.approx(prediction.metrics(labels))
    assert torch.equal(posterior.predict(labelled, 6).outputs, prediction.outputs)

    posterior.save(path := tmp_path / "posterior.safetensors")
    trained = {n for n, p in model.named_parameters() if p.requires_grad}
    saved = safetensors.torch.load_file(path)
    assert saved.keys() == {f"{kind}/{n}" for n in trained for kind in ("mu", "sigma")}
    assert {tensor.dtype for tensor in saved.values()} == {torch.float32}
    loaded = pw.load(path, fresh := build(name))
    assert torch.equal(loaded.predict(x, 6).outputs, prediction.outputs)
    for own, source in (posterior, model), (loaded, fresh):
        for copy in own.contents.model, own.mean_model(), *own.sample_models(2):
            for n, parameter in source.named_parameters():
                shared = copy.get_parameter(n).data_ptr() == parameter.data_ptr()
                assert shared != parameter.requires_grad
                assert copy.get_parameter(n).dtype == parameter.dtype
