"""Each peer's training loop, written as its own documentation advises.

A peer takes a workload and its data, does its set-up, and returns a function that trains for
one round. All of them shuffle and gather their batches, as `priorwise.fit` does.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from networks import Workload
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

Round = Callable[[], object]
warnings.filterwarnings("ignore", category=FutureWarning, module="posteriors")


def batches(work: Workload, x: Tensor, y: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(work.epochs):
        for rows in torch.randperm(work.rows, device=x.device).split(work.batch):
            yield x.index_select(0, rows), y.index_select(0, rows)


def with_adam(model: nn.Module, kl: Any, work: Workload, x: Tensor, y: Tensor) -> Round:
    optimiser = torch.optim.Adam(model.to(x.device).parameters(), 1e-3, fused=True)

    def train() -> None:
        for inputs, labels in batches(work, x, y):
            optimiser.zero_grad()
            loss = cross_entropy(model(inputs), labels)
            (loss + kl(model) / work.rows if kl else loss).backward()
            optimiser.step()

    return train


def ordinary(work: Workload, x: Tensor, y: Tensor) -> Round:
    return with_adam(work.build(), None, work, x, y)


def ivon(work: Workload, x: Tensor, y: Tensor) -> Round:
    from ivon import IVON

    model = work.build().to(x.device)
    optimiser = IVON(model.parameters(), lr=0.1, ess=work.rows)

    def train() -> None:
        for inputs, labels in batches(work, x, y):
            with optimiser.sampled_params(train=True):
                optimiser.zero_grad()
                cross_entropy(model(inputs), labels).backward()
            optimiser.step()

    return train


def posteriors(work: Workload, x: Tensor, y: Tensor) -> Round:
    import torchopt
    from posteriors.vi import diag

    model = work.build().to(x.device)

    def log_posterior(weights: dict[str, Tensor], batch: tuple) -> tuple[Tensor, Tensor]:
        logits = torch.func.functional_call(model, weights, batch[0])
        log_prior = -sum(w.square().sum() for w in weights.values()) / 2
        return log_prior / work.rows - cross_entropy(logits, batch[1]), torch.tensor([])

    method = diag.build(log_posterior, torchopt.adam(1e-3), 1 / work.rows, init_log_sds=-4.0)
    state = method.init(dict(model.named_parameters()))

    def train() -> None:
        for batch in batches(work, x, y):
            method.update(state, batch, inplace=True)

    return train


def as_torchbnn(model: Any) -> nn.Module:
    import torchbnn as bnn

    def convert(layer: Any) -> nn.Module:
        if isinstance(layer, nn.Linear):
            return bnn.BayesLinear(0, 0.1, layer.in_features, layer.out_features)
        if isinstance(layer, nn.Conv2d):
            sizes = layer.in_channels, layer.out_channels, layer.kernel_size
            return bnn.BayesConv2d(0, 0.1, *sizes, padding=layer.padding)
        return layer

    return nn.Sequential(*map(convert, model))


def torchbnn(work: Workload, x: Tensor, y: Tensor) -> Round:
    import torchbnn as bnn

    return with_adam(as_torchbnn(work.build()), bnn.BKLLoss(reduction="sum"), work, x, y)


def as_bayesian_torch(model: nn.Module) -> nn.Module:
    from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn

    settings = {"prior_mu": 0.0, "prior_sigma": 1.0, "posterior_mu_init": 0.0}
    settings |= {"posterior_rho_init": -3.0, "type": "Reparameterization", "moped_enable": False}
    dnn_to_bnn(model, settings)
    return model


def bayesian_torch(work: Workload, x: Tensor, y: Tensor) -> Round:
    from bayesian_torch.models.dnn_to_bnn import get_kl_loss

    return with_adam(as_bayesian_torch(work.build()), get_kl_loss, work, x, y)


def numpyro(work: Workload, x: Tensor, y: Tensor) -> Round:
    import jax
    import numpyro as npr
    from numpyro.infer import SVI, TraceMeanField_ELBO, autoguide

    layers: Any = work.build()

    def model(inputs: Any, labels: Any) -> None:
        for index, layer in enumerate(layers):
            weights = [
                npr.sample(
                    f"{index}.{name}", npr.distributions.Normal(0, 0.1).expand(p.shape).to_event()
                )
                for name, p in layer.named_parameters()
            ]
            inputs = in_jax(layer, inputs, *weights)
        with npr.plate("rows", len(labels)), npr.handlers.scale(scale=work.batches):
            npr.sample("y", npr.distributions.Categorical(logits=inputs), obs=labels)

    guide = autoguide.AutoNormal(model, init_loc_fn=npr.infer.init_to_sample, init_scale=0.01)
    svi = SVI(model, guide, npr.optim.Adam(1e-3), TraceMeanField_ELBO())
    data = jax.numpy.asarray(x.cpu().numpy()), jax.numpy.asarray(y.cpu().numpy())
    state = svi.init(jax.random.PRNGKey(0), *(part[: work.batch] for part in data))
    update = jax.jit(lambda s, x, y, rows: svi.update(s, x[rows], y[rows])[0], donate_argnums=0)

    def train() -> None:
        nonlocal state
        for _ in range(work.epochs):
            for rows in torch.randperm(work.rows).view(-1, work.batch).int().numpy():
                state = update(state, *data, rows)
        jax.block_until_ready(state)

    return train


def in_jax(layer: nn.Module, x: Any, *weights: Any) -> Any:
    import jax

    if isinstance(layer, nn.Linear):
        return x @ weights[0].T + weights[1]
    if isinstance(layer, nn.Conv2d):
        padding = "SAME" if any(layer.padding) else "VALID"
        return jax.lax.conv(x, weights[0], (1, 1), padding) + weights[1][:, None, None]
    if isinstance(layer, nn.MaxPool2d):
        rows, channels, height, width = x.shape
        return x.reshape(rows, channels, height // 2, 2, width // 2, 2).max((3, 5))
    if isinstance(layer, nn.Flatten):
        return x.reshape(len(x), -1)
    return {nn.ReLU: jax.nn.relu, nn.Tanh: jax.numpy.tanh}[type(layer)](x)


PEERS = {
    "ordinary training": ordinary,
    "IVON": ivon,
    "NumPyro": numpyro,
    "torchbnn": torchbnn,
    "bayesian-torch": bayesian_torch,
    "posteriors": posteriors,
}
