"""Fine-tunes a Hugging Face text classifier into a posterior, with the Trainer.

    python examples/with_transformers.py reviews.csv [--model NAME] [--resume]

The CSV file has a `text` column, and a `label` column of class numbers. A tenth of its rows are
held out. It needs priorwise's `transformers` extra.
"""

import argparse

import pandas as pd
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    TrainingArguments,
)

import priorwise as pw
from priorwise.training.variational.trainer import VariationalTrainer


def fine_tune(model, train, held_out, collator, folder, resume=None, **settings) -> pw.Posterior:
    bnn = pw.Variational(model, rows=len(train))
    usual = {"learning_rate": 2e-5, "per_device_train_batch_size": 16, "eval_strategy": "epoch"}
    trainer = VariationalTrainer(
        bnn,
        TrainingArguments(folder, **usual | settings),
        data_collator=collator,
        train_dataset=train,
        eval_dataset=held_out,
    )
    trainer.train(resume_from_checkpoint=resume)
    return bnn.posterior()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--output", default="checkpoints")
    parser.add_argument("--resume", action="store_true", help="from the latest checkpoint")
    options = parser.parse_args()
    table = pd.read_csv(options.csv).sample(frac=1, random_state=0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows = [
        {**tokenizer(text, truncation=True, max_length=128), "labels": label}
        for text, label in zip(table["text"], table["label"], strict=True)
    ]
    held_out, train = rows[: len(rows) // 10], rows[len(rows) // 10 :]
    model = AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=int(table["label"].max()) + 1
    )
    collator = DataCollatorWithPadding(tokenizer)
    posterior = fine_tune(model, train, held_out, collator, options.output, options.resume)
    print(posterior.evaluate(DataLoader(held_out, 64, collate_fn=collator), samples=8))
    posterior.save(f"{options.output}/posterior.safetensors")


if __name__ == "__main__":
    main()
