"""Each row meets its own target, and each prediction its own row."""

import numpy as np
import pandas as pd
import pytest
import torch
from problems import fit, flat
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset

from priorwise.data.order import slicing
from priorwise.errors import DataError

X = torch.randn(33, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1) + 0.1 * X[:, 0].flip(0)
ROWS = TensorDataset(X, Y)


def line(data, **options):
    torch.manual_seed(0)
    return fit(nn.Linear(3, 1), data, epochs=3, **options)


@pytest.fixture(scope="module")
def posterior():
    return line((X, Y))


@pytest.mark.parametrize("batches", [[[3, 1], [2, -1, 2]], [[slice(0, 2), slice(4, 6)]]])
def test_slicing_a_loaders_tensors_gives_its_own_batches(batches):
    loader = DataLoader(ROWS, batch_sampler=batches)
    assert slicing(loader) is not loader
    torch.testing.assert_close(list(slicing(loader)), list(loader))


class Permuting(Sampler):
    def __iter__(self):
        return iter(np.random.permutation(33))


class PermutingBatches(Sampler):
    def __iter__(self):
        return (rows.tolist() for rows in torch.randperm(33).split(8))


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "drop_last": True},
        {"sampler": torch_data.WeightedRandomSampler(torch.ones(33), 50)},
        {"sampler": torch_data.DistributedSampler(ROWS, 1, 0)},
        {"sampler": Permuting()},
        {"batch_sampler": PermutingBatches(), "batch_size": 1},
        {
            "sampler": torch_data.BatchSampler(torch_data.RandomSampler(ROWS), 8, True),
            "batch_size": None,
        },
        {"dataset": Stream(), "drop_last": True},
    ],
)
def test_predictions_are_in_the_data_sets_order(posterior, options):
    loader = DataLoader(**{"dataset": ROWS, "batch_size": 8} | options)
    before, expected = dict(vars(loader)), posterior.predict(X).mean
    assert torch.allclose(posterior.predict(loader).mean, expected, atol=1e-6)
    in_turn = torch.cat([each.mean for each in posterior.predict_batches(loader)])
    assert torch.allclose(in_turn, expected, atol=1e-6)
    assert vars(loader) == before


@pytest.mark.parametrize("sampler", [list, torch_data.SubsetRandomSampler])
def test_chosen_rows_are_predicted_as_they_were_listed(posterior, sampler):
    rows = [9, 2, 30, 4]
    found = posterior.predict(DataLoader(ROWS, 3, sampler=sampler(rows))).mean
    assert torch.allclose(found, posterior.predict(X[rows]).mean, atol=1e-6)


def test_a_sampler_of_other_rows_each_time_is_refused(posterior):
    class Some(Sampler):
        def __iter__(self):
            return iter(torch.randperm(33)[:9].tolist())

    with pytest.raises(DataError, match="other rows at each pass"):
        posterior.predict(DataLoader(ROWS, 3, sampler=Some()))


@pytest.mark.parametrize("index", [range(33), [f"row {n}" for n in range(33)]], ids=["0", "text"])
def test_series_are_matched_to_a_frame_by_index(index):
    x, y = pd.DataFrame(X.numpy(), index), pd.Series(Y.numpy(), index)
    weight = pd.Series(np.arange(33.0), index)
    expected = line((X, Y), sample_weight=weight.to_numpy())
    found = line((x, y.sort_values()), sample_weight=weight[::-1])
    assert torch.equal(flat(found.mean), flat(expected.mean))
    assert found.evaluate((x, y.sort_values())) == expected.evaluate((X, Y))


def test_other_labels_match_by_position_and_repeated_ones_are_refused(posterior):
    lagged = pd.DataFrame(X.numpy()), pd.Series(Y.numpy(), range(1, 34))
    assert posterior.evaluate(lagged) == posterior.evaluate((X, Y))
    index = np.arange(33) // 2
    with pytest.raises(DataError, match="some repeat"):
        line((pd.DataFrame(X.numpy(), index), pd.Series(Y.numpy(), index[::-1])))


def test_rows_with_masked_targets_are_left_out():
    hidden, weight = np.arange(33) % 5 == 0, np.arange(33.0)
    y = np.ma.masked_equal(np.where(hidden, -999, Y.numpy()), -999)
    expected = line((X[~hidden], Y[~hidden]), sample_weight=weight[~hidden])
    found = line((X, y), sample_weight=weight)
    assert torch.equal(flat(found.mean), flat(expected.mean))
    assert found.evaluate((X, y)) == expected.evaluate((X[~hidden], Y[~hidden]))


def test_other_masked_entries_are_refused(posterior):
    x = np.ma.masked_greater(X.numpy(), 1.5)
    for call in lambda: line((x, Y)), lambda: line((X, x)), lambda: posterior.predict(list(x)):
        with pytest.raises(DataError, match="masked entries"):
            call()
    assert torch.equal(posterior.predict(np.ma.array(X.numpy())).mean, posterior.predict(X).mean)


@pytest.mark.parametrize(
    ("data", "size"),
    [(Stream(), 16), (DataLoader(ROWS, 16), None), (list(ROWS), 16), ((X, Y), 2)],
    ids=["stream", "loader", "data set", "pairs of rows"],
)
def test_a_batch_norm_trains_though_the_last_batch_has_one_row(data, size):
    torch.manual_seed(0)
    data = torch_data.ConcatDataset([data]) if isinstance(data, list) else data
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    posterior = fit(model, data, batch_size=size, epochs=60, family="dirac", factor=0)
    assert posterior.evaluate((X, Y))["rmse"] < 0.7 * Y.std()


def test_the_rows_beside_a_single_one_count_for_nothing():
    def loss(output, target):
        return (output[:, 0] - target) ** 2

    options = {"family": "dirac", "factor": 0, "loss": loss, "lr": 1e-9}
    posterior = line(DataLoader(ROWS, 16), **options)
    expected = loss(posterior.mean_model()(X), Y).mean()
    assert posterior.history[0].loss == pytest.approx(float(expected.detach()), rel=1e-4)
