"""`priorwise demo`: from a penalty to predictions with uncertainty, on real data."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from priorwise.explanation import explain
from priorwise.training.fit import fit

_PENALTY = "mu**2/2"
_UNSEEN_DIGIT = 9
_FACTOR = 0.03


def run() -> None:
    print(f"1. Is weight decay, {_PENALTY}, Bayesian when the weights are Gaussian?\n")
    explanation = explain(_PENALTY)
    print(explanation)
    print(f"\nThe repair is {explain(explanation.repair).verdict}.")

    print(
        f"\n2. Train with the repair, on scikit-learn's 8x8 digits without the {_UNSEEN_DIGIT}s.\n"
    )
    x, y = load_digits(return_X_y=True)
    x, known = x / 16, y != _UNSEEN_DIGIT
    x_train, x_test, y_train, y_test = train_test_split(x[known], y[known], random_state=0)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 100), nn.ReLU(), nn.Linear(100, 9))
    posterior = fit(
        model,
        (x_train, y_train),
        penalty=explanation.repair,
        family="gaussian",
        factor=_FACTOR,
        seed=0,
    )
    print(posterior)

    print(
        f"\n3. Predict {len(y_test)} held-out images, and the {_UNSEEN_DIGIT}s that it never saw.\n"
    )
    familiar, strange = posterior.predict(x_test), posterior.predict(x[~known])
    for name, value in familiar.metrics(y_test).items():
        print(f"  {name.replace('_', ' '):<18} {value:.3f}")
    print(f"\n  {'':<18} {'confidence':>10}  {'model uncertainty (nats)'}")
    for name, prediction in (("held-out digits", familiar), ("the unseen digit", strange)):
        confidence = prediction.probs.amax(1).mean()
        print(f"  {name:<18} {confidence:>10.3f}  {prediction.model_entropy.mean():.3f}")
