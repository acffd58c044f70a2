"""When a step is replayed as a graph. A stand-in records, so that no GPU is needed."""

import random

import pytest
import torch
from problems import LinearProblem

from priorwise.network.batches import Batch
from priorwise.training.graphs import Replayed

COUNTER = []


class Recorder:
    def __init__(self, waits=False, fails=False):
        self.waits, self.fails, self.recordings = waits, fails, 0

    def rehearse(self, step):
        return step(), self.waits

    def record(self, step):
        if self.fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.recordings += 1
        return step


def run(recorder, sizes, extra=lambda: None):
    """Checks that each batch is stepped on exactly once."""
    seen = []

    def step(batch):
        extra()
        seen.append(batch.args[0].clone())
        return batch.args[0].sum()

    replayed = Replayed(step, recorder, lambda: len(COUNTER))
    batches = [torch.full((size,), float(index)) for index, size in enumerate(sizes)]
    assert [replayed(Batch((x,), {})) for x in batches] == [x.sum() for x in batches]
    assert all(torch.equal(*pair) for pair in zip(seen, batches, strict=True))
    return recorder.recordings


def test_each_recurring_shape_gets_one_graph_up_to_a_limit():
    assert run(Recorder(), [4, 3] * 10 + [9]) == 2
    assert run(Recorder(), list(range(1, 9)) * 6) == 4


@pytest.mark.parametrize(
    ("recorder", "extra"),
    [
        (Recorder(waits=True), lambda: None),
        (Recorder(fails=True), lambda: None),
        (Recorder(), random.random),
        (Recorder(), lambda: COUNTER.append(1)),
        (Recorder(), lambda: torch.rand(())),
    ],
)
def test_a_step_that_a_graph_would_freeze_runs_as_usual(recorder, extra):
    assert run(recorder, [4] * 10, extra) == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("epochs", [1_000, 10_000], ids=["eager pass", "compiled pass"])
def test_a_gpu_finds_the_conjugate_posterior(epochs):
    problem = LinearProblem()
    problem.model.cuda()
    problem.mean, problem.mean_field_sd = problem.mean.cuda(), problem.mean_field_sd.cuda()
    posterior = problem.fit(epochs=epochs)
    assert problem.mean_error(posterior) < 0.1
    assert problem.sd_error(posterior) < 0.05
