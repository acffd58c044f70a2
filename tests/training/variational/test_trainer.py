"""`VariationalTrainer` on language models: accumulation, NEFTune, several GPUs and saving."""

import peft
import pytest
import torch
import transformers
from language_models import as_rows, bert, counting, gpt, llama, t5, with_lora
from problems import flat
from safetensors.torch import load_file

import priorwise as pw
from priorwise.training.variational.trainer import VariationalTrainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
DATA = counting(8)
ONE_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}


def trainer_of(bnn, folder, data=DATA, **settings):
    arguments = transformers.TrainingArguments(folder, **QUIET | ONE_STEP | settings)
    return VariationalTrainer(bnn, arguments, train_dataset=as_rows(data))


def points(model):
    return pw.Variational(model, family="dirac", penalty="mu**2/2")


@pytest.mark.parametrize(("build", "first"), [(gpt, 1), (bert, 0), (t5, 0)])
@pytest.mark.parametrize("size", [1, 3])
def test_accumulating_unequal_batches_descends_the_whole_objective(build, first, size, tmp_path):
    data = DATA | {"labels": DATA["labels"].index_fill(0, torch.tensor(2), -100)}
    bnn, reference = points(build()), points(build())
    split = {"per_device_train_batch_size": size, "gradient_accumulation_steps": -(-8 // size)}
    trainer_of(bnn, tmp_path, data, **split).train()
    tokens = (data["labels"][:, first:] != -100).sum()
    (reference(**data).loss + reference.penalty() / tokens).backward()
    torch.optim.SGD(reference.parameters(), 1.0).step()
    torch.testing.assert_close(bnn.posterior().mean, reference.posterior().mean)


def test_neftune_adds_its_noise(tmp_path):
    plain, noisy = points(gpt()), points(gpt())
    trainer_of(plain, tmp_path).train()
    trainer_of(noisy, tmp_path, neftune_noise_alpha=5).train()
    assert not torch.allclose(flat(plain.posterior().mean), flat(noisy.posterior().mean))


def test_several_gpus_without_torchrun_take_the_same_step_on_one(tmp_path):
    bnn, reference = points(gpt()), points(gpt())
    arguments = transformers.TrainingArguments(tmp_path, **QUIET | ONE_STEP)
    arguments.per_device_train_batch_size, arguments._n_gpu = 4, 2
    with pytest.warns(UserWarning, match="torchrun"):
        trainer = VariationalTrainer(bnn, arguments, train_dataset=as_rows(DATA))
    trainer.train()
    trainer_of(reference, tmp_path).train()
    torch.testing.assert_close(bnn.posterior().mean, reference.posterior().mean)


@pytest.mark.parametrize("is_adapter", [False, True])
def test_save_model_writes_what_transformers_peft_and_priorwise_load(is_adapter, tmp_path):
    bnn = pw.Variational(with_lora(llama()) if is_adapter else gpt())
    trainer = trainer_of(bnn, tmp_path)
    trainer.train()
    trainer.save_model()
    if is_adapter:
        assert not (tmp_path / "model.safetensors").exists()
        loaded = peft.PeftModel.from_pretrained(llama(), tmp_path, is_trainable=True).eval()
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    posterior = bnn.posterior()
    torch.testing.assert_close(loaded(**DATA).logits, posterior.mean_model()(**DATA).logits)
    torch.testing.assert_close(
        pw.load(tmp_path / "posterior.safetensors", loaded).std, posterior.std
    )


def test_an_adapters_checkpoint_resumes_without_the_frozen_base(tmp_path):
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    unbroken, resumed = (pw.Variational(with_lora(llama())) for _ in range(2))
    trainer_of(unbroken, tmp_path, **settings).train()
    names = load_file(tmp_path / "checkpoint-1/model.safetensors")
    assert all("lora_" in name for name in names if name.startswith("model."))
    trainer_of(resumed, tmp_path, **settings).train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.posterior().mean, unbroken.posterior().mean)
