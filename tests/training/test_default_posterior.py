"""A network's default posterior, where a mean-field one is sure and wrong."""

import pickle

import pytest
import torch
from problems import blobs, flat, mlp
from sklearn.datasets import make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn
from torch.distributions import Normal, Poisson
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import priorwise as pw
from priorwise.data.folds import Folds
from priorwise.data.sources import as_source
from priorwise.engine.default_posterior.relevance import Kernel, relevances


def fit(model, data, **options):
    return pw.fit(model, data, **{"seed": 0, "progress": False, "epochs": 400} | options)


def noisy(rows, seed=0, noise=0.7):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 5, generator=generator)
    return x, x[:, 0] + x[:, 1].abs() + noise * torch.randn(rows, generator=generator)


def coins(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 6, generator=generator)
    return x, torch.bernoulli((x[:, 0] - x[:, 1]).sigmoid(), generator=generator).long()


class Jittered(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.01 * torch.randn(self.x.shape[1]), self.y[index]


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def with_copies(x, y):
    return x.repeat(3, 1) + 0.01 * torch.randn(3 * len(x), x.shape[1]), y.repeat(3)


FORMS = {
    "arrays": lambda x, y: {"data": (x, y)},
    "weights": lambda x, y: {"data": (x, y), "sample_weight": 50 * torch.rand(len(x)) + 25},
    "near copies": lambda x, y: {"data": with_copies(x, y)},
    "augmented": lambda x, y: {"data": DataLoader(Jittered(x, y), 64, shuffle=True)},
    "stream": lambda x, y: {"data": Stream(x, y)},
    "validation": lambda x, y: {"data": (x, y), "validation": noisy(100, seed=2)},
    "a KL": lambda x, y: {"data": (x, y), "penalty": pw.KL(pw.FanIn(2.0))},
    "a factor": lambda x, y: {"data": (x, y), "factor": 0.05},
    "student-t": lambda x, y: {"data": (x, y), "loss": pw.losses.StudentT()},
}


@pytest.mark.parametrize("form", FORMS)
def test_intervals_hold_on_few_rows(form):
    torch.manual_seed(0)
    posterior = fit(mlp(5, 40, 1), **FORMS[form](*noisy(40)))
    scores = posterior.evaluate(noisy(1_000, seed=1))
    assert 0.8 < scores["coverage"] < 0.99
    assert scores["nll"] < 1.65  # a constant scores 1.72, and the truth 1.06


def test_five_rows_give_wide_intervals_on_average():
    fits = (fit(mlp(5, 20, 1), noisy(5, seed), epochs=200) for seed in range(4))
    coverages = [posterior.evaluate(noisy(500, seed=9))["coverage"] for posterior in fits]
    assert sum(coverages) / 4 > 0.75


def test_the_noise_is_told_from_the_models_doubt():
    posterior = fit(mlp(5, 40, 1), noisy(400, noise=0.3), epochs=200)
    prediction = posterior.predict(noisy(500, seed=1)[0])
    assert prediction.noise_std.mean() == pytest.approx(0.3, rel=0.15)
    assert prediction.model_std.median() < 0.25


@pytest.mark.parametrize("loader", [False, True])
def test_a_classifier_keeps_up_with_logistic_regression(loader):
    training, test = coins(200), coins(2_000, seed=1)
    data = DataLoader(TensorDataset(*training), 200, shuffle=True) if loader else training
    posterior = fit(mlp(6, 24, 24, 2), data, epochs=800)
    peer = log_loss(test[1], LogisticRegression().fit(*training).predict_proba(test[0]))
    assert posterior.evaluate(test)["nll"] < peer + 0.06


def test_counts_are_covered():
    def counts(rows, seed):
        x = noisy(rows, seed)[0]
        return x, Poisson((1 + x[:, 0] / 2).exp()).sample()

    torch.manual_seed(0)
    posterior = fit(mlp(5, 30, 1), counts(30, 0), loss=pw.losses.Poisson())
    x, y = counts(1_000, 1)
    scores = posterior.evaluate((x, y))
    assert scores["coverage"] > 0.88
    assert scores["nll"] < -Poisson(y.mean()).log_prob(y).mean()


def test_bands_widen_in_a_gap():
    torch.manual_seed(0)
    x = torch.cat([torch.linspace(-2, -1, 50), torch.linspace(1, 2, 50)])[:, None]
    posterior = fit(mlp(1, 50, 1), (x, x[:, 0].mul(2).cos() + 0.1 * torch.randn(100)))
    inside, among = posterior.predict(torch.tensor([[0.0], [1.5]])).model_std
    assert inside > 10 * among


def test_a_classifier_doubts_far_from_its_data():
    x, y = make_moons(250, noise=0.15, random_state=1)
    posterior = fit(mlp(2, 32, 32, 2), (x, y), epochs=400)
    angles = torch.linspace(0, 6.28, 100)
    far = posterior.predict(10 * torch.stack([angles.cos(), angles.sin()], 1))
    assert far.probs.amax(1).mean() < 0.87
    assert posterior.evaluate(make_moons(500, noise=0.15, random_state=2))["nll"] < 0.2


def test_a_given_prior_and_noise_are_the_whole_objective():
    given = {"penalty": pw.KL(Normal(0.0, 0.8)), "loss": pw.losses.Gaussian(0.5), "factor": 2.0}
    default, named = (
        fit(mlp(5, 6, 1), noisy(30), family=family, epochs=50, **given)
        for family in (None, "linearised")
    )
    torch.testing.assert_close(flat(default.mean), flat(named.mean))
    torch.testing.assert_close(default.covariance(), named.covariance(), rtol=1e-3, atol=1e-5)


def test_a_vague_prior_alone_predicts_nearly_as_well_as_its_mean_field_fit():
    given, data = {"penalty": pw.KL(Normal(0.0, 1.0))}, noisy(200)
    default, mean_field = (
        fit(mlp(5, 40, 1), data, family=family, **given) for family in (None, "gaussian")
    )
    found, other = (each.evaluate(noisy(1_000, seed=1)) for each in (default, mean_field))
    assert default.factor == 1
    assert found["nll"] < other["nll"] + 0.2  # its mean has no weight noise to regularise it
    assert found["coverage"] < 0.97


def test_layers_may_have_penalties_of_unequal_weight():
    posterior = fit(mlp(5, 8, 1), noisy(40), penalty=pw.KL("-abs(theta)"), factor="heuristic")
    assert posterior.elbo is None
    assert posterior.evaluate(noisy(500, seed=1))["coverage"] > 0.75


def test_many_rows_need_no_pilot_and_all_count_in_the_end(monkeypatch):
    monkeypatch.setattr("priorwise.engine.default_posterior.plan._FEWEST_ROWS_WITHOUT_PILOT", 100)
    monkeypatch.delattr("priorwise.engine.default_posterior.hook._train")
    scores = fit(mlp(5, 20, 1), noisy(1_000), epochs=50).evaluate(noisy(1_000, seed=1))
    assert scores["coverage"] == pytest.approx(0.9, abs=0.05)
    with pytest.warns(UserWarning, match="before it had trained on the 100 rows"):
        fit(mlp(5, 20, 1), noisy(400), callbacks=lambda state: True)


def test_heavy_tails_agree_between_intervals_densities_and_samples():
    torch.manual_seed(0)
    x, y = noisy(100, noise=0.0)
    y = y + 0.2 * torch.distributions.StudentT(2.5).sample((100,))
    prediction = fit(mlp(5, 20, 1), (x, y)).predict(x[:1].expand(2_001, -1), samples=512)
    low, high = (end[0] for end in prediction.interval(0.99))
    assert (high - low) / prediction.std[0] > 2 * 2.7  # a Gaussian's is 2 * 2.58
    density = prediction.log_prob(grid := torch.linspace(low, high, 2_001)).exp()
    assert torch.trapezoid(density, grid) == pytest.approx(0.99, abs=1e-3)
    samples = prediction.sample(200, seed=0)
    assert ((samples > low) & (samples < high)).float().mean() == pytest.approx(0.99, abs=0.003)


@pytest.mark.parametrize("labels", [False, True])
def test_all_that_the_manual_does_agrees_with_predict(labels, tmp_path):
    (x, y), model = (blobs(60), mlp(4, 12, 3)) if labels else (noisy(60), mlp(5, 12, 1))
    posterior = fit(model, (x := 3 * x + 10, y), epochs=100)
    prediction = posterior.predict(x, samples=8)
    at_mean = posterior.predict(x, mean_weights=True).outputs[0]
    with torch.no_grad():
        torch.testing.assert_close(posterior.mean_model()(x), at_mean, atol=1e-4, rtol=1e-4)
        outputs = posterior.ensemble_model(8)(x)
    torch.testing.assert_close(outputs, prediction.outputs, atol=1e-2, rtol=1e-2)
    posterior.save(tmp_path / "posterior")
    for other in (pw.load(tmp_path / "posterior", model), pickle.loads(pickle.dumps(posterior))):
        torch.testing.assert_close(other.predict(x).log_prob(y), prediction.log_prob(y))
    before = posterior.evaluate((x, y))["nll"]
    further = fit(model, (x[:5], y[:5]), penalty=pw.KL(posterior.as_prior()), epochs=100)
    assert further.evaluate((x, y))["nll"] < before + 0.5
    pruned, _ = posterior.prune(0.5, (x, y), epochs=4, progress=False)
    assert isinstance(pruned, nn.Sequential)
    assert (pruned[0].weight == 0).any()


@pytest.mark.parametrize("validation", [None, noisy(30, seed=1)], ids=["pilot", "validation"])
def test_a_resumed_fit_ends_where_it_would_have(validation, tmp_path):
    def run(**options):
        return fit(mlp(5, 8, 1), noisy(40), validation=validation, epochs=120, **options)

    options = {"checkpoint": tmp_path / "run", "resume": True}
    run(callbacks=lambda state: state.epoch >= 50, **options)
    resumed, whole = run(**options), run()
    assert torch.equal(flat(resumed.mean), flat(whole.mean))
    torch.testing.assert_close(flat(resumed.std), flat(whole.std))


@pytest.mark.parametrize("labels", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_near_copies_share_a_fold(labels, seed):
    torch.manual_seed(seed)
    x, y = with_copies(*(coins if labels else noisy)(50, seed))
    folds = Folds(as_source((x, y), x, "the data"), 4, 38, labels)
    weight = folds.training().in_memory.weight
    assert torch.equal(weight[:50].repeat(3, 1), weight)
    assert torch.equal(weight.sum(1), torch.full((150,), 3.0))
    assert folds.held_out().rows == 150


def test_a_tight_class_is_not_taken_for_copies():
    y = torch.arange(60) % 6
    x = torch.eye(6)[y] + 0.01 * torch.randn(60, 6, generator=torch.Generator().manual_seed(0))
    weight = Folds(as_source((x, y), x, "the data"), 4, 15, True).training().in_memory.weight
    assert all(weight[y == label].any(0).all() for label in range(6))


def test_held_out_rows_say_whether_anything_was_learned():
    x, y = noisy(200)
    learned, nothing = (fit(mlp(5, 20, 1), (x, each), epochs=100) for each in (y, y.flip(0)))
    assert (learned.record.beats_constant, nothing.record.beats_constant) == (True, False)
    assert learned.elbo < 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_pilot_that_ends_early_is_not_lost(error):
    class Failing(Stream):
        passes = 0

        def __iter__(self):
            self.passes += 1
            if self.passes == 150:
                raise error
            return super().__iter__()

    if error is OSError:
        with pytest.raises(OSError) as caught:
            fit(mlp(5, 20, 1), Failing(*noisy(40)))
        posterior = caught.value.posterior
    else:
        with pytest.warns(UserWarning, match="Interrupted"):
            posterior = fit(mlp(5, 20, 1), Failing(*noisy(40)))
        assert posterior.evaluate(noisy(500, seed=1))["coverage"] > 0.8
    assert posterior.evaluate(noisy(500, seed=1))["rmse"] < 1.15


def test_replicates_are_separate_measurements():
    def measured():
        x = (torch.arange(120) % 6).float()[:, None]
        return x, x[:, 0].mul(1.5).sin() + 0.05 * torch.randn(120)

    assert fit(mlp(1, 20, 1), measured()).evaluate(measured())["nll"] < -1.3  # the truth has -1.58


def test_a_fit_that_is_stopped_early_knows_its_errors():
    seen = []
    stopped = fit(mlp(5, 12, 1), noisy(100, noise=0.1), callbacks=lambda s: not seen.append(s))
    for posterior in (stopped, seen[0].posterior):
        assert posterior.evaluate(noisy(500, seed=1, noise=0.1))["coverage"] > 0.8
        assert posterior.std["0.weight"].all()


def test_only_the_random_parameters_have_a_spread():
    std = fit(mlp(5, 12, 1), noisy(30), random="last", epochs=10).std
    assert std["2.weight"].all()
    assert not std["0.weight"].any()


class Fresh(IterableDataset):
    def __iter__(self):
        return zip(*noisy(40, int(torch.randint(1_000_000, ()))), strict=True)


class WithIds(nn.Module):
    def __init__(self):
        super().__init__()
        self.ids, self.head = nn.Embedding(4, 5), mlp(5, 6, 2)

    def forward(self, x):
        return self.head(self.ids(x[:, 0].long()) + x)


def with_ids(x, y):
    return torch.cat([torch.arange(len(x))[:, None] % 4, x[:, 1:]], 1), (y > 1).long()


@pytest.mark.parametrize(
    "job",
    [
        lambda x, y: (mlp(5, 6, 1), (x, y.abs().round()), {"loss": pw.losses.NegativeBinomial()}),
        lambda x, y: (mlp(5, 6, 1), (x, y), {"sample_weight": torch.arange(1_200) < 100}),
        lambda x, y: (mlp(5, 6, 1), Fresh(), {}),
        lambda x, y: (WithIds(), with_ids(x, y), {}),
    ],
    ids=["a learned concentration", "mostly no weight", "fresh rows", "ids among floats"],
)
def test_unusual_jobs_get_the_default_too(job):
    x, y = noisy(1_200)
    model, data, options = job(x, y)
    posterior = fit(model, data, epochs=5, **options)
    assert posterior.blocks[0].family.is_linearised
    assert posterior.evaluate(data)["nll"] < 3


def tanh_network(inputs):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )


def test_scattered_exact_rows_are_believed_and_noisy_ones_are_not():
    def bowl(x):
        return 100 * (x[:, 1] - 3 * (x[:, 0] - 0.5) ** 2) ** 2

    *designs, new = torch.rand(625, 2, generator=torch.Generator().manual_seed(0)).split(
        [25] * 5 + [500]
    )
    misfits, coverages = [], []
    for x in designs:  # for any one design, the choice and the coverage vary widely
        exact = pw.fit(tanh_network(2), (x, bowl(x)), seed=0)
        misfits.append((exact.predict(x).mean - bowl(x)).abs().max() / bowl(x).std())
        coverages.append(exact.evaluate((new, bowl(new)))["coverage"])
    assert sorted(misfits)[2] < 0.01  # in the others, held-out rows clearly favour smoothing
    assert sum(coverages) / 5 > 0.75

    x = torch.rand(40, 2)
    y = 10 * x[:, 0] + torch.randn(40)
    assert (pw.fit(tanh_network(2), (x, y), seed=0).predict(x).mean - y).std() > 0.6


def test_one_row_with_weight_is_enough():
    x, y = noisy(6)
    posterior = fit(mlp(5, 8, 1), (x, y), sample_weight=torch.eye(6)[2])
    assert posterior.predict(x).std.isfinite().all()


def test_a_search_finds_a_minimum_that_random_points_would_miss():
    generator = torch.Generator().manual_seed(0)
    x, unit = torch.rand(5, 2, generator=generator), torch.distributions.Normal(0.0, 1.0)

    def distance(x):
        return (x - torch.tensor([0.3, 0.6])).square().sum(1)

    for _ in range(10):
        candidates, y = torch.rand(2_000, 2, generator=generator), distance(x)
        found = pw.fit(tanh_network(2), (x, y), seed=0).predict(candidates)
        z = (y.min() - found.mean) / found.model_std
        improvement = found.model_std * (z * unit.cdf(z) + unit.log_prob(z).exp())
        x = torch.cat([x, candidates[improvement.argmax()][None]])
    assert distance(x).min() < 0.03**2  # 15 random points come so near once in 24 tries


def test_relevances_find_the_term_that_made_the_targets():
    torch.manual_seed(0)
    roots = torch.randn(3, 60, 10, dtype=torch.float64)
    kernel = Kernel(roots @ roots.mT, roots[1] @ torch.randn(10, dtype=torch.float64))
    gains = torch.tensor(relevances([kernel]), dtype=torch.float64)
    assert gains[1] > 10 * gains[[0, 2]].max()
    assert float(kernel.variance(gains.square())) == pytest.approx(1)
    assert relevances([kernel._replace(targets=0 * kernel.targets)]) is None


def test_as_a_prior_it_learns_from_new_rows_and_keeps_the_old_ones():
    torch.manual_seed(0)
    model, (x, y), test = mlp(5, 20, 1), noisy(160), noisy(1_000, seed=1)
    first = fit(model, (x[:100], y[:100]))
    second = fit(model, (x[100:], y[100:]), penalty=pw.KL(first.as_prior()))
    assert second.evaluate(test)["nll"] < first.evaluate(test)["nll"] + 0.05
