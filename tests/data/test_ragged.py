"""Batches from a collate function, whose inputs have no row for each example."""

import dataclasses
import types

import pytest
import torch
from problems import fit
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

import priorwise as pw
from priorwise.data.containers import map_within
from priorwise.posterior import outputs

WEIGHTS = torch.tensor([1.0, -1.0, 0.5])


def examples(count, seed):
    """Sets of vectors, each with a linear function of their sum. The last ones hold one vector."""
    generator = torch.Generator().manual_seed(seed)
    lengths = [*torch.randint(1, 6, (count - 2,), generator=generator).tolist(), 1, 1]
    sets = [torch.randn(length, 3, generator=generator) for length in lengths]
    return [(x, x.sum(0) @ WEIGHTS + 0.05 * torch.randn((), generator=generator)) for x in sets]


@dataclasses.dataclass(slots=True)
class Graph:
    nodes: torch.Tensor
    owner: torch.Tensor
    count: int
    y: torch.Tensor | None = None


def owners(sets):
    return torch.repeat_interleave(torch.tensor([len(x) for x in sets]))


def pooled(nodes, owner, count=None):
    return nodes.new_zeros(count or int(owner.max()) + 1, 3).index_add(0, owner, nodes)


def by_offsets(nodes, offsets):
    return torch.stack([part.sum(0) for part in nodes.tensor_split(offsets[1:])])


# For each form: the inputs that a collate function makes of some sets, and how to sum each set.
FORMS = {
    "offsets": (
        lambda sets: (torch.cat(sets), torch.tensor([0, *map(len, sets[:-1])]).cumsum(0)),
        by_offsets,
    ),
    "segments": (lambda sets: (torch.cat(sets), owners(sets)), pooled),
    "packed": (
        lambda sets: (pack_sequence(sets, enforce_sorted=False),),
        lambda packed: pad_packed_sequence(packed)[0].sum(0),
    ),
    "list": (lambda sets: (list(sets),), lambda sets: torch.stack([x.sum(0) for x in sets])),
    "time first": (lambda sets: (pad_sequence(sets),), lambda padded: padded.sum(0)),
    "graph": (
        lambda sets: (Graph(torch.cat(sets), owners(sets), len(sets)),),
        lambda graph: pooled(graph.nodes, graph.owner, graph.count),
    ),
    "dict": (
        lambda sets: ({"nodes": torch.cat(sets), "owner": owners(sets), "count": len(sets)},),
        pooled,
    ),
}


class Pooling(nn.Module):
    def __init__(self, pool, head=None):
        super().__init__()
        self.pool, self.head = pool, head or nn.Linear(3, 1)

    def forward(self, *args, **kwargs):
        return self.head(self.pool(*args, **kwargs))


def loader(rows, collate, labelled=True, **options):
    def collate_rows(batch):
        sets, targets = zip(*batch, strict=True)
        inputs = collate(sets)
        if labelled:
            return *inputs, torch.stack(targets)
        return inputs if len(inputs) > 1 else inputs[0]

    return DataLoader(rows, 10, collate_fn=collate_rows, **options)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_and_predicts(form, tmp_path, monkeypatch):
    collate, pool = FORMS[form]
    held_out = examples(22, seed=1)
    sets, y = [x for x, _ in held_out], torch.stack([y for _, y in held_out])
    training = loader(examples(30, seed=0), collate, shuffle=True)
    fitted = fit(Pooling(pool), training, validation=loader(held_out, collate), epochs=60, draws=2)
    fitted.save(tmp_path / "posterior")
    posterior = pw.load(tmp_path / "posterior", Pooling(pool))
    assert posterior.record.rows == 30
    expected = posterior.predict(loader(held_out, collate))
    assert (expected.mean - y).abs().max() < 0.25
    inputs = collate(sets)
    whole = inputs if len(inputs) > 1 else inputs[0]
    for x in whole, loader(held_out, collate, labelled=False, shuffle=True):
        assert torch.allclose(posterior.predict(x).mean, expected.mean, atol=1e-5)
    rmse = float((expected.mean - y).square().mean().sqrt())
    for data in loader(held_out, collate), (*inputs, y):
        assert posterior.evaluate(data)["rmse"] == pytest.approx(rmse, rel=1e-3)
    monkeypatch.setattr(outputs, "MOST_HELD_OUTPUTS", 64)
    large = posterior.predict(loader(held_out, collate))
    assert torch.allclose(large.interval(0.9)[0], expected.interval(0.9)[0], atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"members": 3}, {"family": pw.Particles(3)}], ids=str)
def test_a_network_learns_from_graphs_that_hold_their_targets(options):
    def collate(batch):
        sets, targets = zip(*batch, strict=True)
        store = {"nodes": torch.cat(sets).double(), "owner": owners(sets)}
        return types.SimpleNamespace(store=store, y=torch.stack(targets) > 0)

    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2))
    data = DataLoader(examples(60, seed=0), 20, collate_fn=collate)
    posterior = fit(Pooling(lambda g: pooled(**g.store), head), data, epochs=60, **options)
    assert posterior.evaluate(data)["accuracy"] > 0.85
    assert posterior.predict(data).probs.shape == (60, 2)


@pytest.mark.parametrize("form", ["segments", "packed", "list", "graph"])
def test_ragged_inputs_may_have_any_units(form, tmp_path):
    collate, pool = FORMS[form]

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 1)
            nn.init.constant_(self.last.weight, 0.01)  # or it could pass for a trained model

        def forward(self, x, *rest):
            x = map_within(lambda t: self.first(t).tanh() if t.is_floating_point() else t, x)
            return self.last(pool(x, *rest))

    found = []
    for scale, shift in (1, 0), (torch.tensor([1e4, 1, 1e-3]), torch.tensor([5e4, 100, 0])):
        rows = [(x * scale + shift, y) for x, y in examples(30, seed=0)]
        fit(Network(), loader(rows, collate), epochs=5).save(tmp_path / "posterior")
        posterior = pw.load(tmp_path / "posterior", Network())
        found.append(posterior.predict(loader(rows, collate), mean_weights=True).mean)
        exported = posterior.mean_model()(*collate([x for x, _ in rows]))
        assert torch.allclose(exported[:, 0], found[-1], atol=1e-2)
    assert torch.allclose(*found, atol=1e-2)


def test_a_recurrent_layer_takes_packed_sequences():
    class Reader(nn.GRU):
        def forward(self, packed):
            return 5 * super().forward(packed)[1][0, :, :1]

    torch.manual_seed(0)
    data = loader(examples(30, seed=0), FORMS["packed"][0])
    before, after = (fit(Reader(3, 4), data, epochs=e).evaluate(data)["rmse"] for e in (0, 40))
    assert after < 0.7 * before


def test_a_nan_within_a_ragged_batch_is_refused():
    rows = examples(10, seed=0)
    rows[3][0][0, 0] = torch.nan
    with pytest.raises(pw.errors.DataError, match="x is NaN"):
        fit(Pooling(FORMS["graph"][1]), loader(rows, FORMS["graph"][0]))
