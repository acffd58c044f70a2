"""The examples for Lightning and the Hugging Face Trainer, on tiny random models."""

import runpy
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from problems import flat
from torch.utils.data import DataLoader

import priorwise as pw
from priorwise.training.variational.trainer import VariationalTrainer

EXAMPLES = Path(__file__).parents[3] / "examples"
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": []}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def same(first, second):
    return all(
        torch.equal(flat(getattr(first, name)), flat(getattr(second, name)))
        for name in ("mean", "std")
    )


def test_lightning_trains_saves_and_resumes(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "with_lightning.py"))
    train, held_out = example["digits"]()

    def fit(epochs, **options):
        module = example["Classifier"](len(train))
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, DataLoader(train, 64), DataLoader(held_out, 512), **options)
        return trainer, module.bnn.posterior()

    trainer, posterior = fit(2)
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    loaded = example["Classifier"].load_from_checkpoint(tmp_path / "saved.ckpt")
    assert same(loaded.bnn.posterior(), posterior)
    trainer, resumed = fit(3, ckpt_path=tmp_path / "saved.ckpt")
    assert trainer.global_step == 3 * len(DataLoader(train, 64))
    assert resumed.evaluate(held_out)["nll"] < posterior.evaluate(held_out)["nll"] < 1.5


def classifier():
    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 12}
    config = transformers.DistilBertConfig(max_position_embeddings=4, **sizes)
    return transformers.DistilBertForSequenceClassification(config).eval()


def language_model():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 4, "vocab_size": 12}
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | still | tokens))


def sentences(label):
    tokens = torch.randint(1, 12, (32, 4), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": label(row), "unused": "text"} for row in tokens]


@pytest.mark.parametrize(
    ("build", "label"),
    [(classifier, lambda row: row[0] % 2), (language_model, lambda row: row)],
    ids=["classifier", "tied language model"],
)
def test_the_trainer_resumes_to_the_same_posterior(build, label, tmp_path):
    fine_tune = runpy.run_path(str(EXAMPLES / "with_transformers.py"))["fine_tune"]
    rows = sentences(label)
    settings = QUIET | {"max_steps": 4, "save_steps": 2, "gradient_checkpointing": True}
    settings["per_device_train_batch_size"] = (
        8  # between epochs, the Trainer loses its seed's place
    )
    unbroken = fine_tune(build(), rows, rows[:8], None, tmp_path, **settings)
    resumed = fine_tune(
        build(), rows, rows[:8], None, tmp_path, tmp_path / "checkpoint-2", **settings
    )
    assert same(resumed, unbroken)
    # At a learning rate of 2e-5, the scales still move.
    start = pw.Variational(build()).posterior()
    assert (flat(unbroken.std) / flat(start.std)).nanmedian() > 1.1
    tokens = torch.stack([row["input_ids"] for row in rows])
    assert unbroken.predict({"input_ids": tokens}, 2).probs.isfinite().all()


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_trainers_step_descends_the_objective_per_token(accumulated, tmp_path):
    rows = sentences(lambda row: row)
    tokens = torch.stack([row["input_ids"] for row in rows])
    bnn, reference = (pw.Variational(language_model(), family="dirac") for _ in range(2))
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=32 // accumulated,
        gradient_accumulation_steps=accumulated,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        max_steps=1,
        save_strategy="no",
        **QUIET,
    )
    trainer = VariationalTrainer(bnn, arguments, train_dataset=rows)
    trainer.train()
    (reference(tokens, labels=tokens).loss + reference.penalty() / (32 * 3)).backward()
    torch.optim.SGD(reference.parameters(), 1.0).step()
    torch.testing.assert_close(bnn.posterior().mean, reference.posterior().mean)
    assert trainer.evaluate(rows)["eval_loss"] > 0
