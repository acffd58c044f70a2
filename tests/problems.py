"""Small problems with known answers, shared by the tests."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.distributions import MultivariateNormal, Normal

import priorwise as pw
from priorwise.engine.job import Job
from priorwise.engine.objective import bind
from priorwise.engine.options import Options
from priorwise.engine.run import Run
from priorwise.engine.schedules import choose_schedule


def fit(model, *arguments, **options):
    """A seeded fit, in which a network is mean-field unless `family=None` asks for its default."""
    defaults = {"seed": 0, "progress": False}
    if isinstance(model, nn.Module) and sum(p.ndim > 1 for p in model.parameters()) > 1:
        defaults["family"] = "gaussian"
    return pw.fit(model, *arguments, **defaults | options)


def flat(by_name):
    return torch.cat([tensor.flatten() for tensor in by_name.values()]).double()


def mlp(*widths, seed=0):
    torch.manual_seed(seed)
    layers = []
    for index in range(len(widths) - 1):
        layers += [nn.Linear(widths[index], widths[index + 1]), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def blobs(rows=96, seed=0):
    """Three classes in four dimensions."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(rows) % 3
    return torch.randn(rows, 4, generator=generator) + 3 * torch.eye(3, 4)[y], y


@dataclass
class LinearProblem:
    """Bayesian linear regression with a bias, whose posterior is known exactly."""

    rows: int = 120
    inputs: int = 4
    correlation: float = 0.4
    size: float = 1.0
    noise: float = 0.5
    prior_sd: float = 2.0
    seed: int = 0

    def __post_init__(self):
        torch.manual_seed(self.seed)
        own, shared = torch.randn(self.rows, self.inputs), torch.randn(self.rows, 1)
        self.x = own * (1 - self.correlation) ** 0.5 + shared * self.correlation**0.5
        self.y = self.size * (self.x @ torch.randn(self.inputs) + 1)
        self.y += self.noise * torch.randn(self.rows)
        self.model = nn.Linear(self.inputs, 1)
        self.design = torch.column_stack([self.x, torch.ones(self.rows)]).double()
        self.precision = self.design.T @ self.design / self.noise**2
        self.precision += torch.eye(self.inputs + 1) / self.prior_sd**2
        self.covariance = self.precision.inverse()
        self.mean = self.covariance @ self.design.T @ self.y.double() / self.noise**2
        self.mean_field_sd = self.precision.diagonal() ** -0.5

    @property
    def log_evidence(self):
        marginal = self.prior_sd**2 * self.design @ self.design.T
        marginal += self.noise**2 * torch.eye(self.rows)
        return float(MultivariateNormal(marginal[0] * 0, marginal).log_prob(self.y.double()))

    def fit(self, data=None, **options):
        objective = {
            "loss": pw.losses.Gaussian(noise=self.noise),
            "penalty": pw.KL(Normal(0.0, self.prior_sd)),
            "family": "gaussian",
        }
        return fit(self.model, (self.x, self.y) if data is None else data, **objective | options)

    def mean_error(self, posterior):
        """The largest, in mean-field sds."""
        return ((flat(posterior.mean) - self.mean) / self.mean_field_sd).abs().max()

    def sd_error(self, posterior):
        return (flat(posterior.std) / self.mean_field_sd - 1).abs().max()


def job_of(model, data, **options):
    """What `fit` would hand to its step."""
    run = Run.begin(model, options := Options(**{"seed": 0, "family": "gaussian", **options}))
    info = run.inspect(rows := run.read(data))
    objective = bind(info, options, rows)
    schedule = choose_schedule(info, objective, options, rows.training)
    return Job(run, rows, info, [objective], schedule)
