"""Fine-tunes DistilBERT and ResNet-18 with fit's defaults, and with AdamW at its usual settings.

    python experiments/fine_tuning.py --data DIR [distilbert] [resnet] [--rows 2000]

The models come from the Hugging Face hub, through `transformers`.
DIR holds:

- sentence_polarity/rt-polarity.pos and .neg: the sentence polarity dataset v1.0 (Pang and Lee,
  2005; CC BY 4.0), as `nltk.download("sentence_polarity")` unpacks it.
- cifar.npz: CIFAR-10 (Krizhevsky, Nair and Hinton), as the arrays x_train, y_train, x_test and
  y_test, with images of shape (32, 32, 3) in bytes.

So that it runs on a CPU, it keeps only short sentences, and enlarges the images to just 64 pixels.
AdamW gets the same starting weights, epochs and batch size, weight decay 0.01, gradients clipped
at 1, and a learning rate that warms up for a tenth of the steps and then falls linearly.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

import priorwise as pw
from priorwise.models.inspection.info import FINE_TUNING_BATCH_SIZE as BATCH_SIZE

DISTILBERT, RESNET = "distilbert/distilbert-base-uncased", "microsoft/resnet-18"
TOKENS, PIXELS = 24, 64
AGREEMENT_ROWS, AGREEMENT_DRAWS = 250, 4

Data = dict[str, Tensor]


def rows_of(data: Data, rows: Tensor | slice) -> Data:
    return {key: values[rows] for key, values in data.items()}


def inputs_of(data: Data) -> Data:
    return {key: values for key, values in data.items() if key != "labels"}


def sentences(folder: Path, train: int, test: int) -> tuple[Data, Data]:
    paths = (folder / "sentence_polarity" / f"rt-polarity.{end}" for end in ("neg", "pos"))
    negative, positive = (path.read_text("utf-8").splitlines() for path in paths)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    tokens = tokenizer(negative + positive, padding=True, return_tensors="pt")
    data = {key: tokens[key][:, :TOKENS] for key in ("input_ids", "attention_mask")}
    data["labels"] = torch.tensor([0] * len(negative) + [1] * len(positive))
    short = (tokens["attention_mask"].sum(1) <= TOKENS).nonzero().flatten()
    short = short[torch.randperm(len(short), generator=torch.Generator().manual_seed(0))]
    if train + test > len(short):
        raise SystemExit(f"There are only {len(short)} short sentences.")
    return rows_of(data, short[:train]), rows_of(data, short[-test:])


def images(folder: Path, train: int, test: int) -> tuple[Data, Data]:
    arrays = np.load(folder / "cifar.npz")
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])  # ImageNet's

    def split(name: str, rows: int) -> Data:
        x = (torch.tensor(arrays[f"x_{name}"][:rows]) / 255 - mean) / std
        x = F.interpolate(x.permute(0, 3, 1, 2), PIXELS, mode="bilinear")
        return {"pixel_values": x, "labels": torch.tensor(arrays[f"y_{name}"][:rows]).long()}

    return split("train", train), split("test", test)


def text_model(name: str = DISTILBERT) -> nn.Module:
    return transformers.AutoModelForSequenceClassification.from_pretrained(name)


def image_model(**head: int) -> nn.Module:
    load = transformers.AutoModelForImageClassification.from_pretrained
    return load(RESNET, ignore_mismatched_sizes=True, **head)


class Case(NamedTuple):
    data: Callable[[Path, int, int], tuple[Data, Data]]
    model: Callable[[], nn.Module]  # with a fresh head
    lr: float
    with_trained_head: Callable[[], nn.Module]


CASES = {
    "distilbert": Case(
        sentences, text_model, 5e-5, lambda: text_model(f"{DISTILBERT}-finetuned-sst-2-english")
    ),
    "resnet": Case(images, lambda: image_model(num_labels=10), 3e-4, image_model),
}


@torch.no_grad()
def logits(model: nn.Module, data: Data) -> Tensor:
    batches = torch.arange(len(data["labels"])).split(128)
    return torch.cat([model.eval()(**inputs_of(rows_of(data, rows))).logits for rows in batches])


def agreement(model: nn.Module, data: Data) -> float:
    """How often a single draw, before any step, has the model's own top prediction."""
    start = pw.fit(model, data, epochs=0, seed=0, progress=False)
    original = logits(model, data).argmax(1)
    draws = (start.predict(inputs_of(data), 1, seed=seed).probs for seed in range(AGREEMENT_DRAWS))
    return float(torch.cat([probs.argmax(1) == original for probs in draws]).float().mean())


def adamw(model: nn.Module, data: Data, lr: float, epochs: int) -> nn.Module:
    model, rows = copy.deepcopy(model).train(), len(data["labels"])
    optimiser = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01, fused=True)
    steps = epochs * math.ceil(rows / BATCH_SIZE)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, steps // 10, steps)
    for _ in range(epochs):
        for batch in torch.randperm(rows).split(BATCH_SIZE):
            model(**rows_of(data, batch)).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    return model


def show(label: str, log_probs: Tensor, labels: Tensor, seconds: float) -> None:
    accuracy, nll = (log_probs.argmax(1) == labels).float().mean(), F.nll_loss(log_probs, labels)
    print(f"{label}: accuracy {accuracy:.1%}, NLL {nll:.3f}, {seconds:.0f} s of CPU", flush=True)


def compare(name: str, train: Data, test: Data, seed: int, draws: int) -> None:
    case = CASES[name]
    torch.manual_seed(seed)
    model, began = case.model(), time.process_time()
    posterior = pw.fit(model, train, seed=seed, progress=False)
    seconds, epochs = time.process_time() - began, posterior.record.epochs
    probs = posterior.predict(inputs_of(test), draws).probs
    show(f"{name}, defaults ({epochs} epochs, {draws} draws)", probs.log(), test["labels"], seconds)
    began = time.process_time()
    tuned = adamw(model, train, case.lr, epochs)
    seconds = time.process_time() - began
    show(
        f"{name}, AdamW at {case.lr:g}", logits(tuned, test).log_softmax(1), test["labels"], seconds
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", choices=[*CASES, []], help="by default, all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=2000, help="to train on")
    parser.add_argument("--test-rows", type=int, default=2000)
    parser.add_argument("--draws", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--fast-products",
        action="store_true",
        help="both methods multiply matrices in bfloat16, where the processor can",
    )
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in options.cases or CASES:
        case = CASES[name]
        train, test = case.data(options.data, options.rows, options.test_rows)
        torch.set_float32_matmul_precision("highest")
        share = agreement(case.with_trained_head(), rows_of(test, slice(AGREEMENT_ROWS)))
        print(f"{name}: before any step, {share:.1%} of draws agree", flush=True)
        torch.set_float32_matmul_precision("medium" if options.fast_products else "highest")
        compare(name, train, test, options.seed, options.draws)


if __name__ == "__main__":
    main()
