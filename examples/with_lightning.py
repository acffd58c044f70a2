"""Trains a Bayesian classifier of scikit-learn's 8x8 digits with Lightning.

    python examples/with_lightning.py [--epochs 40] [--resume CHECKPOINT]

It needs priorwise's `lightning` extra. The digits are Alpaydin and Kaynak's, from the UCI
repository, and come with scikit-learn.
"""

import argparse

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw


class Classifier(lightning.LightningModule):
    def __init__(self, rows: int, hidden: int = 100) -> None:
        super().__init__()
        self.save_hyperparameters()
        model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))
        self.bnn = pw.Variational(model, rows=rows)

    def training_step(self, batch, index):
        x, y = batch
        return cross_entropy(self.bnn(x), y) + self.bnn.penalty() / self.bnn.rows

    def validation_step(self, batch, index):
        x, y = batch
        with self.bnn.mean_weights():
            self.log("validation loss", cross_entropy(self.bnn(x), y), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.bnn.parameter_groups(), lr=3e-3)


def digits() -> tuple[TensorDataset, TensorDataset]:
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return tuple(TensorDataset(x[rows].float() / 16, y[rows]) for rows in order.split(1_400))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--resume", help="a checkpoint under lightning_logs/")
    options = parser.parse_args()
    train, held_out = digits()
    module = Classifier(len(train))
    loaders = DataLoader(train, 64, shuffle=True), DataLoader(held_out, 256)
    lightning.Trainer(max_epochs=options.epochs).fit(module, *loaders, ckpt_path=options.resume)
    print(module.bnn.posterior().evaluate(held_out))


if __name__ == "__main__":
    main()
