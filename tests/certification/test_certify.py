"""`certify`, on problems whose true risk is known, and on data that would void its proof."""

import math
import pickle

import pytest
import torch
from problems import blobs, fit, flat, mlp
from scipy import stats
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise.certification import bounds, rows
from priorwise.certification import training as bound_training
from priorwise.certification.risk import ErrorRate, estimate_risk
from priorwise.data.batches import Batch
from priorwise.errors import DataError, ModelError, ObjectiveError


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(bound_training, "_FEWEST_STEPS", 60)


def certify(model, data, **options):
    return pw.certify(model, data, **{"epochs": 20, "draws": 300, "progress": False} | options)


def signs(count):
    x = torch.randn(count, 10)
    return x, (x[:, 0] > 0).float()


def test_the_bound_covers_a_known_risk_and_follows_from_its_terms():
    data, model = signs(1000), nn.Linear(10, 1, bias=False)
    found = certify(model, data, loss=pw.losses.Bernoulli(), prior_share=0.02, epochs=100)
    q, prior = found.posterior, found.prior

    def true_risk(posterior):
        weights = posterior.sample(4000, seed=0)["weight"][:, 0]
        return float(torch.arccos(weights[:, 0] / weights.norm(dim=1)).mean()) / math.pi

    assert true_risk(q) < found.bound < true_risk(prior)  # so the second stage has learned
    kl = kl_divergence(*(Normal(flat(p.mean), flat(p.std)) for p in (q, prior))).sum()
    assert found.kl == pytest.approx(float(kl), rel=1e-4)
    spent = (found.kl + math.log(2 * math.sqrt(980) * found.choices / 0.04)) / 980
    risk = found.empirical_bound
    assert stats.entropy([risk, 1 - risk], [found.bound, 1 - found.bound]) == pytest.approx(spent)
    assert q.factor == pytest.approx(bounds.factor_of_bound(risk, found.bound), rel=0.3)
    assert (found.prior_rows, found.rows) == (20, 980)
    assert "one fresh draw" in str(found)
    assert f"{found.held_out_bound:.2%}" in str(pickle.loads(pickle.dumps(found)))


def test_the_estimate_is_the_mean_over_all_rows_and_draws():
    x, y = signs(70)
    posterior = fit(
        nn.Linear(10, 1, bias=False),
        (x, y),
        loss=pw.losses.Bernoulli(),
        family="gaussian",
        epochs=30,
    )
    mean, std = posterior.mean["weight"][0], posterior.std["weight"][0]
    exact = float(Normal(x @ mean * (2 * y - 1), (x * std).norm(dim=1)).cdf(torch.zeros(())).mean())
    source = posterior.source((x, y))
    found = estimate_risk(posterior.contents, ErrorRate(posterior.loss, y), source, 9000)
    assert found.mean == pytest.approx(exact, abs=0.003)
    assert exact < found.upper(0.01) < exact + 0.01


def test_nothing_without_a_kl_learns_from_the_rows_of_the_bound():
    (x, y), seen = blobs(200), []
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.1), nn.Linear(6, 3))
    options = {"random": "last", "augment": lambda x: seen.append(x) or x, "epochs": 5}
    first = certify(model, (x, y), **options)
    is_seen = (x[:, None] == torch.cat(seen)).all(-1).any(1)
    assert is_seen.sum() == first.prior_rows == 140
    second = certify(model, (x.where(is_seen[:, None], 5 - x), y), **options)
    assert second.bound > first.bound
    assert first.prior.units.to_state() == second.posterior.units.to_state()
    assert torch.equal(flat(first.prior.mean), flat(second.prior.mean))
    states = [each.mean_model().state_dict() for each in (first.prior, second.posterior)]
    assert all(torch.equal(states[0][k], states[1][k]) for k in states[0] if k[0] != "3")


@pytest.mark.parametrize("is_smooth", [True, False])
def test_any_bounded_loss_is_certified_in_its_own_units(is_smooth):
    def sample(count):
        x = torch.randn(count, 2)
        return 50 + 9 * x, 300 + 100 * (x[:, 0] + 0.5 * torch.randn(count))

    def miss(output, y):
        gap = (output.squeeze(-1) - y).abs() / 100
        return 1 + 2 * (gap.clamp(max=1) if is_smooth else gap > 1)

    found = certify(nn.Linear(2, 1), sample(600), risk=miss, risk_range=(1, 3))
    x, y = sample(5000)
    true = float(miss(found.posterior.predict(x).outputs, y).float().mean())
    assert true < found.bound < true + 0.5 < 2.4
    assert found.held_out_risk < found.held_out_bound < found.bound


def test_a_label_loss_of_the_users_own_is_certified_by_its_errors():
    found = certify(mlp(4, 3), blobs(300), loss=nn.CrossEntropyLoss(reduction="none"))
    assert found.risk == "error rate"
    assert 1 - found.posterior.evaluate(blobs(999, seed=1))["accuracy"] < found.bound < 0.25


def test_padding_and_several_labels_a_row():
    tokens = torch.randint(1, 6, (300, 8))
    tokens[::2, -2:] = 0
    model = nn.Sequential(nn.Embedding(6, 4, padding_idx=0), nn.Linear(4, 2))
    labels = (tokens % 2).where(tokens > 0, -1)
    found = certify(model, (tokens, labels), loss=pw.losses.Categorical(ignore_index=-1), epochs=40)
    assert math.isfinite(found.kl)
    assert found.empirical_risk < 0.02 < found.bound < 0.2


def test_copies_never_count_as_new_rows():
    x, y = blobs(200)
    doubled = Batch((x.repeat(2, 1),), {}, y.repeat(2))
    with pytest.raises(DataError, match="400 of the 400 rows have an exact copy"):
        certify(mlp(4, 3), (*doubled.args, doubled.target))
    dropped, kept = (rows.split(doubled, 0.5, copies) for copies in ("drop", "keep"))
    assert len(torch.cat([*dropped.prior.args, *dropped.bound.args]).unique(dim=0)) == 200
    assert (dropped.bound.rows, kept.bound.rows, kept.copied) == (100, 200, 0)

    few = rows.split(doubled.select(slice(205)), 0.2, None)
    assert not (few.bound.args[0][:, None] == x[:5]).all(-1).any()
    assert few.copied + few.bound.rows == 164
    assert few.charged(0.0) == few.copied / 164 > 0


def test_a_loader_is_read_only_if_it_gives_the_same_rows():
    class Jittered(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + 0.01 * torch.randn(4), y

    data = TensorDataset(*blobs(100))
    assert certify(mlp(4, 3), DataLoader(data, 16, shuffle=True), epochs=2).rows == 30
    resampled = DataLoader(data, 16, sampler=torch.utils.data.RandomSampler(data, True))
    for changing in (Jittered(*data.tensors), resampled):
        with pytest.raises(DataError, match="differ from one pass to the next"):
            certify(mlp(4, 3), changing)


def test_a_model_that_was_trained_already_draws_a_warning():
    data = blobs(200)
    trained = fit(mlp(4, 8, 3), data, family="dirac", epochs=50).mean_model()
    with pytest.warns(UserWarning, match="looks trained"):
        certify(trained, data, epochs=1)


def test_a_model_that_mixes_its_rows_is_refused():
    model = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3))
    with pytest.raises(ModelError, match="depends on the other rows"):
        certify(model, blobs(), epochs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a bounded loss"),
        ({"risk": lambda output, y: (output[:, 0] - y) ** 2}, "outside risk_range"),
        ({"risk": lambda output, y: (output - y).abs().clamp(max=1)}, "one value per row"),
        ({"risk": torch.eq, "risk_range": (1, 0)}, "upper end"),
        ({"delta": 1}, "delta must be"),
        ({"copies": True}, "copies must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ObjectiveError, match=message):
        certify(nn.Linear(2, 1), (torch.randn(50, 2), 3 * torch.randn(50)), **options)
