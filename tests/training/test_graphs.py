"""When a step is replayed as a graph. A stand-in records, so that no GPU is needed."""

import contextlib
import functools
import gc
import random
import warnings
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from priorwise.data.batches import Batch
from priorwise.engine.graphs import CudaRecorder, Replayed

STATE = SimpleNamespace(log=[], steps=0, count=torch.zeros(()), layer=torch.nn.BatchNorm1d(2))
STATE.generator = random.Random(0)


class Recorder:
    def __init__(self, waits=False, fails=False, used=1):
        self.waits, self.fails, self.used, self.recordings, self.held = waits, fails, used, 0, 0

    def memory(self):
        return self.used, 100

    def release(self):
        self.held = 0

    def rehearse(self, step):
        return step(), self.waits

    def record(self, step):
        if self.fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.recordings += 1
        self.held += 1
        return step


def run(recorder, sizes, extra=lambda: None):
    """Checks that each batch is stepped on exactly once."""
    seen = []

    def step(batch):
        extra()
        seen.append(batch.args[0].clone())
        return batch.args[0].sum()

    replayed = Replayed(recorder, watched=STATE)
    batches = [torch.full((size,), float(index)) for index, size in enumerate(sizes)]
    assert [replayed(step, Batch((x,), {})) for x in batches] == [x.sum() for x in batches]
    assert all(torch.equal(*pair) for pair in zip(seen, batches, strict=True))
    return recorder.recordings


def test_each_recurring_shape_gets_one_graph_up_to_a_limit():
    assert run(Recorder(), [4, 3] * 10 + [9]) == 2
    assert run(Recorder(), list(range(8, 0, -1)) * 6) == 4


@pytest.mark.parametrize(
    ("recorder", "extra"),
    [
        (Recorder(waits=True), lambda: None),
        (Recorder(fails=True), lambda: None),
        (Recorder(used=40), lambda: None),
        (Recorder(), random.random),
        (Recorder(), lambda: STATE.generator.random()),
        (Recorder(), lambda: STATE.log.append(1)),
        (Recorder(), lambda: setattr(STATE, "steps", STATE.steps + 1)),
        (Recorder(), lambda: STATE.count.add_(1)),
        (Recorder(), lambda: setattr(STATE.layer, "running_mean", torch.zeros(2))),
        (Recorder(), lambda: torch.rand(())),
    ],
)
def test_a_step_that_a_graph_would_freeze_runs_as_usual(recorder, extra):
    assert run(recorder, [4] * 10, extra) == 0


def test_a_batch_larger_than_any_before_runs_beside_no_graph():
    recorder, held = Recorder(), []
    assert run(recorder, [4] * 5 + [9] + [4] * 5, lambda: held.append(recorder.held)) == 2
    assert held[4:6] == [1, 0]


def test_a_failed_capture_has_freed_its_tensors_before_the_step_runs():
    made, alive = [], []

    class Short(Recorder):
        def record(self, step):
            activations = torch.zeros(3)
            made.append(weakref.ref(activations))
            raise torch.OutOfMemoryError

    run(Short(), [4] * 4, lambda: alive.extend(each() is not None for each in made))
    assert alive == [False]


@pytest.fixture
def cuda(monkeypatch):
    """Torch's own signatures, with no device behind them."""
    fake = mock.MagicMock(spec=torch.cuda, graph=mock.create_autospec(torch.cuda.graph))
    fake.stream.return_value = fake.device.return_value = contextlib.nullcontext()
    fake.graph.return_value = contextlib.nullcontext()
    fake.default_generators = [mock.Mock(spec=torch.default_generator)]
    monkeypatch.setattr(torch, "cuda", fake)
    return fake


def test_a_rehearsal_hears_of_waits_and_passes_other_warnings_on(cuda):
    def rehearsed(message):
        step = functools.partial(warnings.warn, message, stacklevel=1)
        return CudaRecorder(torch.device("cuda", 0)).rehearse(step)[1]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert rehearsed("called a synchronizing CUDA operation")
        assert not rehearsed("the model's own")
    assert [str(warning.message) for warning in caught] == ["the model's own"]


def test_a_steps_memory_is_the_most_that_the_cache_has_held(cuda):
    recorder = CudaRecorder(torch.device("cuda", 0))
    cuda.memory_allocated.return_value, cuda.mem_get_info.return_value = 10, (50, 100)
    cuda.memory_reserved.side_effect = 40, 15
    assert [recorder.memory(), recorder.memory()] == [(30, 80), (30, 55)]


def test_a_failed_capture_leaves_the_generator_usable(cuda):
    with pytest.raises(RuntimeError, match="not permitted"):
        CudaRecorder(torch.device("cuda", 0)).record(lambda: Recorder(fails=True).record(None))
    (generator,) = cuda.default_generators
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state.return_value)
    assert gc.isenabled()
