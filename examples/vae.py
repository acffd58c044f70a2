"""Audit a VAE's latent penalty, repair it, and train with both on scikit-learn's 8x8 digits.

    python examples/vae.py [--epochs 60]

The digits are Alpaydin and Kaynak's, from the UCI repository.
"""

import argparse
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

import priorwise as pw

LATENT = 8
Penalty = Callable[[Tensor, Tensor], Tensor]


def sparse_codes(mu: Tensor, sigma: Tensor) -> Tensor:
    """The usual KL, with L1 on the means in place of their squares. It looks harmless."""
    return (mu.abs() + sigma**2 / 2 - sigma.log()).sum()


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, 128), nn.ReLU(), nn.Linear(128, 64))

    def encode(self, x: Tensor) -> Normal:
        mu, log_sigma = self.encoder(x).chunk(2, dim=-1)
        return Normal(mu, log_sigma.exp())

    def log_likelihood(self, x: Tensor, z: Tensor) -> Tensor:
        """Each pixel counts the inked dots among 16."""
        pixels = torch.distributions.Binomial(16, logits=self.decoder(z))
        return pixels.log_prob((16 * x).round()).sum(-1)


def train(penalty: Penalty, images: Tensor, epochs: int) -> VAE:
    torch.manual_seed(0)
    vae = VAE()
    optimiser = torch.optim.Adam(vae.parameters(), lr=3e-3)
    for _ in range(epochs):
        for x in images[torch.randperm(len(images))].split(128):
            q = vae.encode(x)
            loss = penalty(q.loc, q.scale).sum() - vae.log_likelihood(x, q.rsample()).sum()
            optimiser.zero_grad()
            (loss / len(x)).backward()
            optimiser.step()
    return vae


@torch.no_grad()
def scores(vae: VAE, penalty: Penalty, prior: Distribution, x: Tensor) -> tuple[float, ...]:
    """Per image: the training objective, the evidence bound, and the evidence by sampling."""
    q = vae.encode(x)
    z = q.sample((200,))
    fit = vae.log_likelihood(x, z)
    weights = fit + (prior.log_prob(z) - q.log_prob(z)).sum(-1)
    objective = fit.mean() - penalty(q.loc, q.scale).sum() / len(x)
    evidence = weights.logsumexp(0).mean() - torch.tensor(len(z)).log()
    return float(objective), float(weights.mean()), float(evidence)


def main(epochs: int) -> None:
    audit = pw.explain(sparse_codes)
    print(audit)
    prior = pw.explain(audit.repair).prior

    torch.manual_seed(0)
    images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
    held_out, training = images[torch.randperm(len(images))].tensor_split([300])
    print(f"\nNats per held-out image, under the prior of {audit.repair!r}:")
    print(f"{'trained with':<14}{'objective':>11}{'bound':>9}{'evidence':>10}")
    for name, penalty in (("the penalty", sparse_codes), ("its repair", audit.repair)):
        objective, bound, evidence = scores(
            train(penalty, training, epochs), penalty, prior, held_out
        )
        print(f"{name:<14}{objective:>11.2f}{bound:>9.2f}{evidence:>10.2f}")
    print("\nOnly the repair's objective is the evidence bound, so only it can compare models.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=60)
    main(parser.parse_args().epochs)
