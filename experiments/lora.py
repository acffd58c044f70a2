"""LoRA with priorwise's defaults, beside AdamW, AdamW with a fitted temperature, and IVON.

    python experiments/lora.py --data DIR [distilgpt2] [distilbert] [--seeds 3]

It needs `transformers`, `peft` and `ivon-opt`. DIR holds two of NLTK's corpora, unpacked:

- qc: questions, labelled with the kind of answer that they ask for (Li and Roth, 2002). distilgpt2
  answers with one of six words, through its own frozen output layer.
- sentence_polarity: sentences from film reviews (Pang and Lee, 2005). DistilBERT gets a new head.

Every block has adapters of rank 8, on a base in bfloat16. All methods share the starting weights,
the epochs and the batch size. Validation rows choose the peers' settings with the first seed, and
each temperature. `fit` and the Trainer never see them. `laplace` starts from AdamW's adapter.
"""

import argparse
import math
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers as hf
from fine_tuning import Data, inputs_of, rows_of
from torch import Tensor, nn
from torch.nn import functional as F

import priorwise as pw
from priorwise.training.variational.trainer import VariationalTrainer

ROWS, TEST_ROWS, BATCH_SIZE, EPOCHS, DRAWS = 512, 1_000, 32, 10, 8  # as `fit` chooses for ROWS
STEPS = EPOCHS * ROWS // BATCH_SIZE
ANSWERS = {
    "ABBR": " abbreviation",
    "DESC": " description",
    "ENTY": " entity",
    "HUM": " person",
    "LOC": " location",
    "NUM": " number",
}
RATES = [float(f"{digit}e{power}") for power in range(-6, 3) for digit in (1, 3)]
IVON_SIZES = (1e7, 1e6)  # its effective sample size, which sets the noise

Predictor = Callable[[Data], Tensor]  # gives log-probabilities
Rows = list[tuple[str, int]]


def questions(folder: Path) -> Rows:
    lines = (folder / "qc" / "train.txt").read_text("latin1").splitlines()
    kinds = {line.split(" ", 1)[1]: [*ANSWERS].index(line.split(":")[0]) for line in lines}
    return [(f"{text} Answer type:", y) for text, y in kinds.items() if len(text.split()) <= 10]


def reviews(folder: Path) -> Rows:
    paths = (folder / "sentence_polarity" / f"rt-polarity.{end}" for end in ("neg", "pos"))
    texts = enumerate(path.read_text("utf-8").splitlines() for path in paths)
    return [(text.strip(), y) for y, lines in texts for text in lines if len(text.split()) <= 16]


def causal(name: str) -> nn.Module:
    """The language model, with only the rows of its output layer that are answers."""
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.GPT2ForSequenceClassification.from_pretrained(
        name,
        num_labels=len(ANSWERS),
        pad_token_id=tokenizer.eos_token_id,
        activation_function="gelu_pytorch_tanh",  # the same function, in one kernel
        use_cache=False,
        dtype=torch.bfloat16,
    )
    words = [tokenizer(word).input_ids[0] for word in ANSWERS.values()]
    model.score.weight.data = model.transformer.wte.weight.data[words]
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config)


def encoder(name: str) -> nn.Module:
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.bfloat16)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"])
    return peft.get_peft_model(model, config)


class Case(NamedTuple):
    checkpoint: str
    rows: Callable[[Path], Rows]
    tokens: int  # longer rows are left out, so that it runs on a CPU
    build: Callable[[str], nn.Module]
    adamw_rate: float  # where each search starts
    ivon_rate: float

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        model = self.build(self.checkpoint).train()
        for parameter in trained(model):
            parameter.data = parameter.data.float()
        return model

    def data(self, folder: Path) -> tuple[Data, Data, Data]:
        """The training, validation and test rows."""
        rows, tokenizer = self.rows(folder), hf.AutoTokenizer.from_pretrained(self.checkpoint)
        random.Random(0).shuffle(rows)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

        def short(some: Rows) -> Data:
            texts, labels = zip(*some, strict=True)
            found = tokenizer([*texts], padding=True, return_tensors="pt")
            data = {key: found[key][:, : self.tokens] for key in ("input_ids", "attention_mask")}
            is_short = found["attention_mask"].sum(1) <= self.tokens
            return rows_of(data | {"labels": torch.tensor(labels)}, is_short)

        validation, others = short(rows[-1500:-1000]), short(rows[:-1500] + rows[-1000:])
        test = rows_of(others, slice(ROWS, ROWS + TEST_ROWS))
        return rows_of(others, slice(ROWS)), validation, test


CASES = {
    "distilgpt2": Case("distilbert/distilgpt2", questions, 13, causal, 1e-2, 1.0),
    "distilbert": Case("distilbert/distilbert-base-uncased", reviews, 16, encoder, 3e-4, 0.1),
}


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def logits(model: nn.Module, data: Data) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16):
        return model(**inputs_of(data)).logits.float()


@torch.no_grad()
def log_probs(model: nn.Module, data: Data) -> Tensor:
    batches = torch.arange(len(data["labels"])).split(128)
    return torch.cat([logits(model.eval(), rows_of(data, rows)) for rows in batches]).log_softmax(1)


def training(model: nn.Module, optimiser: torch.optim.Optimizer, data: Data) -> Iterator[None]:
    """Trains one epoch for each item, with a warm-up, a linear decay and gradients clipped at 1."""
    schedule = hf.get_linear_schedule_with_warmup(optimiser, STEPS // 10, STEPS)

    def backward(batch: Data) -> None:
        optimiser.zero_grad()
        F.cross_entropy(logits(model, batch), batch["labels"]).backward()
        nn.utils.clip_grad_norm_(trained(model), 1.0)

    for _ in range(EPOCHS):
        for rows in torch.randperm(len(data["labels"])).split(BATCH_SIZE):
            if hasattr(optimiser, "sampled_params"):
                with optimiser.sampled_params(train=True):
                    backward(rows_of(data, rows))
            else:
                backward(rows_of(data, rows))
            optimiser.step()
            schedule.step()
        yield


def adamw(model: nn.Module, data: Data, lr: float) -> nn.Module:
    for _ in training(model, torch.optim.AdamW(trained(model), lr, fused=True), data):
        pass
    return model.eval()


def tempered(model: nn.Module, validation: Data) -> Predictor:
    found, candidates = log_probs(model, validation), torch.logspace(-0.5, 1, 151)
    best = min(candidates, key=lambda each: F.cross_entropy(found / each, validation["labels"]))
    return lambda data: (log_probs(model, data) / best).log_softmax(1)


def ivon(model: nn.Module, data: Data, lr: float, size: float) -> Predictor:
    from ivon import IVON

    optimiser = IVON(trained(model), lr=lr, ess=size, hess_init=3e-4, weight_decay=1e-6)
    for _ in training(model, optimiser, data):
        pass

    def draw(data: Data) -> Tensor:
        with optimiser.sampled_params():
            return log_probs(model, data)

    return lambda data: torch.stack([draw(data) for _ in range(DRAWS)]).exp().mean(0).log()


def predictor(posterior: pw.Posterior) -> Predictor:
    return lambda data: posterior.predict(inputs_of(data), DRAWS).probs.log()


def by_fit(model: nn.Module, data: Data, seed: int) -> pw.Posterior:
    posterior = pw.fit(model, data, seed=seed, progress=False)
    assert posterior.record.epochs == EPOCHS
    return posterior


def by_trainer(model: nn.Module, data: Data, seed: int) -> pw.Posterior:
    bnn, quiet = pw.Variational(model), {"disable_tqdm": True, "save_strategy": "no"}
    budget = {"num_train_epochs": EPOCHS, "per_device_train_batch_size": BATCH_SIZE}
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder, use_cpu=True, bf16=True, seed=seed, **quiet | budget
        )
        rows = [rows_of(data, row) for row in range(ROWS)]
        VariationalTrainer(bnn, arguments, train_dataset=rows).train()
    return bnn.posterior()


def step_ratio(case: Case, data: Data) -> float:
    """The median of `fit`'s processor time for an epoch over AdamW's. They take turns."""
    data, model, ratios = rows_of(data, slice(4 * BATCH_SIZE)), case.model(0), []
    epochs, ended = training(model, torch.optim.AdamW(trained(model), fused=True), data), [0.0]

    def take_turn(state: object) -> None:
        began = time.process_time()
        next(epochs)
        ended.append(time.process_time())
        ratios.append((began - ended[-2]) / (ended[-1] - began))

    pw.fit(case.model(0), data, epochs=8, callbacks=[take_turn], progress=False)
    return statistics.median(ratios[1:])


def score(label: str, predict: Predictor, data: Data) -> tuple[float, float]:
    found, labels = predict(data), data["labels"]
    accuracy = float((found.argmax(1) == labels).float().mean())
    nll = float(F.nll_loss(found, labels).nan_to_num(math.inf))
    print(f"  {label}: accuracy {accuracy:.1%}, NLL {nll:.3f}", flush=True)
    return accuracy, nll


def least(cost: Callable[[float], float], start: float) -> float:
    """A learning rate that beats its neighbours, which are about 3 times as large and as small."""
    at = RATES.index(start)
    while (best := min(at, at - 1, at + 1, key=lambda index: cost(RATES[index]))) != at:
        at = best
    return RATES[at]


def compare(case: Case, folder: Path, seeds: int) -> None:
    train, validation, test = case.data(folder)
    print(f"{case.checkpoint}, on {len(validation['labels'])} validation rows")
    first_adamw = cache(lambda lr: adamw(case.model(0), train, lr))
    first_ivon = cache(lambda lr, size: ivon(case.model(0), train, lr, size))

    @cache
    def adamw_nll(lr: float) -> float:
        score(f"AdamW at {lr:g}", partial(log_probs, first_adamw(lr)), validation)
        return score("with a temperature", tempered(first_adamw(lr), validation), validation)[1]

    @cache
    def ivon_nll(size: float, lr: float) -> float:
        return score(f"IVON at {lr:g}, {size:g}", first_ivon(lr, size), validation)[1]

    lr = least(adamw_nll, case.adamw_rate)
    rate = least(partial(ivon_nll, IVON_SIZES[0]), case.ivon_rate)
    size = min(IVON_SIZES, key=lambda size: ivon_nll(size, rate))

    scores = defaultdict(list)
    for seed in range(seeds):
        print(f"Seed {seed}, on {len(test['labels'])} test rows")
        point = adamw(case.model(seed), train, lr) if seed else first_adamw(lr)
        methods = {
            "fit": predictor(by_fit(case.model(seed), train, seed)),
            f"AdamW at {lr:g}": partial(log_probs, point),
            "with a temperature": tempered(point, validation),
            f"IVON at {rate:g}, {size:g}": (
                ivon(case.model(seed), train, rate, size) if seed else first_ivon(rate, size)
            ),
        }
        for label, predict in methods.items():
            scores[label].append(score(label, predict, test))
    for label, found in scores.items():
        accuracy, nll = torch.tensor(found).mean(0)
        print(f"{label}, {len(found)} seeds: accuracy {accuracy:.1%}, NLL {nll:.3f}")
    print(f"A step of fit takes {step_ratio(case, train):.2f} times AdamW's")
    print("The other ways, with the first seed", flush=True)
    score("Trainer", predictor(by_trainer(case.model(0), train, 0)), test)
    score("laplace", predictor(pw.laplace(first_adamw(lr), train)), test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", choices=[*CASES, []], help="by default, all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in options.cases or CASES:
        compare(CASES[name], options.data, options.seeds)


if __name__ == "__main__":
    main()
