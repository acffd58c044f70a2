"""A resumed fit is the unbroken one, bit for bit."""

import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from problems import LinearProblem, blobs, fit, flat, mlp
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, Dataset

import priorwise as pw
from priorwise.engine.step import Step
from priorwise.errors import FileError, ObjectiveError


class Crash(Exception):
    pass


class Augmented(Dataset):
    """Draws from all three global generators."""

    def __init__(self):
        self.x, self.y = blobs(48)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row] + (torch.rand(4) + random.random() + np.random.rand()) / 9, self.y[row]


def network():
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
    return nn.Sequential(*layers)


def own_generator():
    return DataLoader(Augmented(), 16, shuffle=True, generator=torch.Generator().manual_seed(1))


def regression():
    problem = LinearProblem(rows=48)
    return problem.x, problem.y


JOBS = {
    "network": lambda: (network(), blobs(48), {"validation": blobs(seed=1)}),
    "auto": lambda: (network(), blobs(120), {"epochs": 140, "batch_size": 40}),
    "dataset": lambda: (network(), Augmented(), {}),
    "loader": lambda: (network(), own_generator(), {}),
    "members": lambda: (network(), blobs(48), {"members": 2}),
    "low rank": lambda: (mlp(4, 5, 3), blobs(48), {"family": pw.families.LowRank(2)}),
    "plain": lambda: (mlp(4, 1), regression(), {"family": "gaussian", "epochs": 30}),
    "particles": lambda: (mlp(4, 5, 1), regression(), {"family": pw.Particles(4), "epochs": 30}),
}


def run(name, **options):
    random.seed(0)
    np.random.seed(0)
    model, data, own = JOBS[name]()
    return fit(model, data, **{"epochs": 12, "batch_size": 16} | own | options)


def everything(posterior):
    tensors = [flat(posterior.mean), flat(posterior.std), *posterior.learned.values()]
    tensors += [*posterior.contents.model.buffers(), *posterior.contents.trace.values()]
    return [tensor.tolist() for tensor in tensors], posterior.record


def before_step(monkeypatch, number, action):
    original = Step.__call__

    def call(step, batch):
        if step.count + 1 == number:
            action()
        return original(step, batch)

    monkeypatch.setattr(Step, "__call__", call)


def crash():
    raise Crash


@pytest.mark.parametrize("name", JOBS)
def test_resuming_changes_nothing(name, tmp_path):
    unbroken = run(name)
    options = {"checkpoint": tmp_path / "run", "checkpoint_every": 7, "resume": True}
    steps = 3 * unbroken.record.epochs
    # It resumes after no steps, within an epoch and at the end of one.
    for number in sorted({3, 9, 23, max(23, steps // 3), steps - 5}):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
            before_step(patch, number, crash)
            run(name, **options)
    assert everything(run(name, **options)) == everything(unbroken)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Step, "__call__", None)  # a finished run trains no more
        assert everything(run(name, **options)) == everything(unbroken)


@pytest.mark.parametrize("scale", [1, 10])  # large inputs make the steps depend on those weights
def test_resuming_needs_neither_the_seed_nor_the_starting_weights(scale, tmp_path, monkeypatch):
    data = scale * blobs()[0], blobs()[1]
    options = {"checkpoint": tmp_path / "run", "checkpoint_every": 5, "resume": True, "epochs": 20}
    unbroken = fit(mlp(4, 8, 3), data, epochs=20, seed=5)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        before_step(patch, 12, crash)
        fit(mlp(4, 8, 3), data, seed=5, **options)
    assert everything(fit(mlp(4, 8, 3, seed=9), data, seed=None, **options)) == everything(unbroken)


def forked(function):
    """A child that starts in milliseconds. One thread keeps it clear of the parent's pool."""

    def child():
        torch.set_num_threads(1)
        function()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_run_killed_at_a_random_moment_ends_as_an_unbroken_one(tmp_path):
    unbroken, chance = everything(run("network", epochs=20)), random.Random(0)
    for trial in range(20):
        options = {"checkpoint": tmp_path / f"{trial}", "checkpoint_every": 2, "resume": True}
        step, delay = chance.randrange(1, 55), chance.uniform(0, 0.005)
        reached, tell = multiprocessing.Pipe(duplex=False)

        def doomed(step=step, tell=tell, options=options):
            before_step(pytest.MonkeyPatch(), step, lambda: tell.send(None))
            run("network", epochs=20, **options)
            time.sleep(60)

        process = forked(doomed)
        assert reached.poll(60)
        time.sleep(delay)  # lands anywhere in a step, a validation or a write
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert (
            everything(run("network", epochs=20, **options | {"checkpoint_every": 99})) == unbroken
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_sigterm_saves_the_step_that_it_interrupts(tmp_path, monkeypatch):
    unbroken, options = run("network"), {"checkpoint": tmp_path / "run", "resume": True}

    def terminated():
        before_step(pytest.MonkeyPatch(), 17, lambda: signal.raise_signal(signal.SIGTERM))
        run("network", **options)

    process = forked(terminated)
    process.join(60)
    assert process.exitcode == -signal.SIGTERM
    before_step(monkeypatch, 17, crash)
    assert everything(run("network", **options)) == everything(unbroken)


def test_ctrl_c_saves_too_and_the_handlers_return(tmp_path, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a batch job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    unbroken, options = run("network"), {"checkpoint": tmp_path / "run", "resume": True}
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    before_step(monkeypatch, 17, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.warns(UserWarning, match="Interrupted in epoch 6"):
        assert run("network", **options).record.ending == "interrupted"
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert everything(run("network", **options)) == everything(unbroken)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    options = {"checkpoint": tmp_path / "run", "checkpoint_every": 5, "resume": True}

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(FileError, match="No space left"):
        before_step(patch, 12, lambda: patch.setattr(os, "fsync", full))
        run("network", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    unbroken = run("network")
    before_step(monkeypatch, 10, crash)
    assert everything(run("network", **options)) == everything(unbroken)


def frozen():
    model = mlp(4, 8, 3)
    model[0].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": mlp(4, 9, 3)}, r"'0.weight' has shape \(8, 4\) in the file but \(9, 4\)"),
        ({"model": frozen()}, "'0.bias' is frozen in one model"),
        ({"data": blobs(seed=1)}, "the data differ"),
        ({"penalty": pw.KL(Normal(0.0, 2.0))}, r"penalty is KL\(Normal\(0, 1\)\) there and KL"),
        ({"family": "laplace"}, "family is Gaussian.* there and Laplace"),
        ({"loss": pw.losses.BetaRobust(pw.losses.Categorical(), 1.2)}, "loss is Categorical"),
        ({"factor": 0.5}, "factor is 1.0 there and 0.5 here"),
        ({"epochs": 3}, "epochs is 2 there and 3 here"),
        ({"init_sigma": 0.1}, "starting scales differ"),
        ({"model": nn.Sequential(*mlp(4, 8), nn.ReLU(True), *mlp(8, 3))}, "layer '1' has"),
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"resume": False}, "exists, and would be overwritten"),
    ],
)
def test_the_checkpoint_of_another_job_is_refused_and_kept(tmp_path, change, message):
    path = tmp_path / "run"
    job = {"model": mlp(4, 8, 3), "data": blobs(), "penalty": pw.KL(Normal(0.0, 1.0)), "epochs": 2}
    job |= {"checkpoint": path, "resume": True}
    fit(**job)
    before = path.read_bytes()
    with pytest.raises(FileError, match=message):
        fit(**job | change)
    assert path.read_bytes() == before


def test_functions_of_one_name_are_told_apart(tmp_path):
    def job(power, weight):
        penalty = lambda mu, sigma: weight * mu**2  # noqa: E731
        loss = lambda output, y: (output[:, 0] - y).abs() ** power  # noqa: E731
        options = {"family": "dirac", "epochs": 1, "checkpoint": tmp_path / "run", "resume": True}
        return fit(mlp(4, 1), regression(), loss=loss, penalty=penalty, **options)

    assert everything(job(2, 1)) == everything(job(2, 1))
    for changed, message in (((1, 1), "loss's values differ"), ((2, 3), "penalty's values differ")):
        with pytest.raises(FileError, match=message):
            job(*changed)


def test_a_run_resumes_under_a_torch_that_describes_layers_otherwise(tmp_path, monkeypatch):
    options = {"checkpoint": tmp_path / "run", "resume": True}
    run("network", callbacks=lambda s: s.epoch == 3, **options)
    construct = nn.Linear.__init__

    def with_a_new_setting(layer, *arguments):
        construct(layer, *arguments)
        layer.new_setting = 1

    monkeypatch.setattr(nn.Linear, "__init__", with_a_new_setting)
    monkeypatch.setattr(nn.Linear, "extra_repr", lambda layer: "other words")
    assert everything(run("network", **options)) == everything(run("network"))


def test_the_code_of_a_model_is_compared_and_its_name_is_not(tmp_path):
    def job(name, activation):
        def forward(self, x):
            return self[1](activation(self[0](x)))

        kind = type(name, (nn.Sequential,), {"forward": forward})
        model = kind(nn.Linear(4, 8), nn.Linear(8, 3))
        return fit(model, blobs(), epochs=1, checkpoint=tmp_path / "run", resume=True)

    assert everything(job("Net", torch.relu)) == everything(job("Renamed", torch.relu))
    with pytest.raises(FileError, match="its forward"):
        job("Net", torch.tanh)


def test_a_damaged_checkpoint_is_refused(tmp_path):
    run("network", checkpoint=(path := tmp_path / "run"))
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    with pytest.raises(FileError, match="checksum"):
        run("network", checkpoint=path, resume=True)


def test_a_stopped_run_goes_on(tmp_path):
    options = {"checkpoint": tmp_path / "run", "resume": True}
    assert run("network", callbacks=lambda s: s.epoch == 3, **options).record.ending == "stopped"
    assert everything(run("network", **options)) == everything(run("network"))


def test_other_files_are_never_overwritten(tmp_path):
    fit(mlp(4, 3), blobs(), epochs=0).save(tmp_path / "posterior")
    (tmp_path / "notes").write_text("mine")
    for path in tmp_path.iterdir():
        before = path.read_bytes()
        with pytest.raises(FileError, match="not a checkpoint"):
            fit(mlp(4, 3), blobs(), checkpoint=path, resume=True)
        with pytest.raises(FileError, match="not a checkpoint"):
            pw.sweep(mlp(4, 3), blobs(), validation=blobs(), checkpoint=path, resume=True, seed=0)
        assert path.read_bytes() == before


def test_a_fit_and_a_sweep_keep_off_each_other(tmp_path):
    job = {"model": mlp(4, 3), "data": blobs(), "validation": blobs(), "epochs": 1, "resume": True}
    fit(**job, checkpoint=tmp_path / "fit")
    pw.sweep(**job, factors=[1], checkpoint=tmp_path / "sweep", progress=False)
    with pytest.raises(FileError, match="it is a sweep's"):
        fit(**job, checkpoint=tmp_path / "sweep")
    with pytest.raises(FileError, match="checkpoint of a fit"):
        pw.sweep(**job, checkpoint=tmp_path / "fit")


def test_a_bad_path_is_found_before_training(tmp_path, monkeypatch):
    before_step(monkeypatch, 1, crash)
    with pytest.raises(FileError, match="Cannot write"):
        run("network", checkpoint=tmp_path / "absent" / "run")
    with pytest.raises(ObjectiveError, match="checkpoint=path"):
        run("network", resume=True)


def test_a_priors_last_digits_do_not_make_it_another_job(tmp_path):
    def run(scale):
        prior = torch.distributions.Normal(0.0, torch.full([4], scale, dtype=torch.float64))
        options = {"penalty": {"0.weight": pw.KL(prior)}, "checkpoint": tmp_path / "run"}
        return fit(mlp(4, 8, 3).double(), blobs(), epochs=1, resume=True, **options)

    assert torch.equal(run(0.3).mean["0.weight"], run(0.3 + 1e-15).mean["0.weight"])
    with pytest.raises(pw.errors.FileError, match="another job"):
        run(0.30001)
