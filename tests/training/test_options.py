"""Callbacks, folds, starting scales, schedules and bfloat16."""

import pytest
import torch
from problems import LinearProblem, blobs, fit, flat, mlp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise.errors import DataError, ObjectiveError


def test_a_callback_sees_each_epoch_and_changes_nothing():
    seen = []

    def watch(state):
        seen.append((state.epoch, state.loss, state.validation, state.posterior))
        torch.rand(3)

    model = nn.Sequential(*mlp(4, 8), nn.Dropout(), nn.Linear(8, 3))
    options = {"validation": blobs(seed=1), "epochs": 6, "batch_size": 16}
    posterior = fit(model, blobs(), callbacks=[watch], **options)
    assert [own[:3] for own in seen] == list(posterior.history)
    assert torch.equal(flat(posterior.mean), flat(fit(model, blobs(), **options).mean))
    assert torch.equal(flat(posterior.mean), flat(seen[posterior.record.best_epoch - 1][3].mean))
    assert not torch.equal(flat(seen[0][3].mean), flat(seen[1][3].mean))


def test_only_a_truth_value_stops_a_fit():
    assert len(fit(mlp(4, 3), blobs(), epochs=3, callbacks=lambda state: 17).history) == 3
    stop = lambda state: torch.tensor(state.epoch) == 2  # noqa: E731
    assert len(fit(mlp(4, 3), blobs(), epochs=3, callbacks=stop).history) == 2


@pytest.mark.parametrize("bytes_held", [1, 2**26])
def test_validation_scores_do_not_depend_on_the_order_of_rows(monkeypatch, bytes_held):
    options = {"epochs": 5, "factor": 1, "init_sigma": 0.3}
    ordered = fit(mlp(4, 8, 3), blobs(), validation=blobs(seed=1), **options).history
    monkeypatch.setattr("priorwise.engine.validation._BYTES_HELD", bytes_held)
    loader = DataLoader(
        TensorDataset(*blobs(seed=1)), 32, shuffle=True, generator=torch.Generator()
    )
    shuffled = fit(mlp(4, 8, 3), blobs(), validation=loader, **options).history
    assert [e.validation for e in shuffled] == pytest.approx([e.validation for e in ordered])


def test_early_stopping_returns_the_best_epoch():
    x, y = blobs()
    stop = pw.callbacks.EarlyStopping(patience=3)
    posterior = fit(mlp(4, 8, 3), (x, y), validation=(x, (y + 1) % 3), epochs=50, callbacks=stop)
    assert posterior.record.ending == "stopped"
    assert posterior.history[-1].epoch == posterior.record.best_epoch + 3
    with pytest.raises(ObjectiveError, match="Pass validation"):
        fit(mlp(4, 8, 3), (x, y), callbacks=stop)
    with pytest.raises(ObjectiveError, match="callbacks must be functions"):
        fit(mlp(4, 8, 3), (x, y), callbacks=["log"])


def test_tensorboard_reads_the_log(tmp_path):
    options = {"validation": blobs(seed=1), "epochs": 12, "batch_size": 16}
    posterior = fit(mlp(4, 8, 3), blobs(), callbacks=pw.callbacks.TensorBoard(tmp_path), **options)
    events = EventAccumulator(str(tmp_path)).Reload()
    logged = events.Scalars("loss/validation")
    assert [event.step for event in logged] == [6 * epoch.epoch for epoch in posterior.history]
    assert [e.value for e in logged] == pytest.approx([e.validation for e in posterior.history])
    assert [event.step for event in events.Scalars("loss/batch")] == [32, 64]
    assert "sd/0.weight" in events.Tags()["scalars"]


@pytest.mark.parametrize("members", [2, 4])  # looped, and batched
def test_each_member_can_weigh_the_rows_its_own_way(members):
    problem = LinearProblem()
    folds = (torch.arange(problem.rows) % members != torch.arange(members)[:, None]).float()
    posterior = problem.fit(members=members, sample_weight=folds, epochs=800)
    for index, fold in enumerate(folds.bool()):
        design, y = problem.design[fold], problem.y[fold].double()
        precision = design.T @ design / problem.noise**2 + torch.eye(5) / problem.prior_sd**2
        exact = torch.linalg.solve(precision, design.T @ y / problem.noise**2)
        assert flat(posterior.member(index).mean) == pytest.approx(exact, abs=0.01)
    with pytest.raises(DataError, match=f"each of {members} members, but the fit has 1"):
        problem.fit(sample_weight=folds)


def test_starting_scales_by_name():
    given = {"0": 0.01, "2.weight": torch.linspace(0.1, 0.2, 8)}
    std = fit(mlp(4, 8, 3), blobs(), init_sigma=given, epochs=0).std
    assert flat({"w": std["0.weight"], "b": std["0.bias"]}) == pytest.approx(0.01)
    torch.testing.assert_close(std["2.weight"], given["2.weight"].expand(3, 8))
    for bad in (-1, "wide", torch.ones(5)):
        with pytest.raises(ObjectiveError, match=r"init_sigma for '0.weight'"):
            fit(mlp(4, 8, 3), blobs(), init_sigma={"0.weight": bad})


def test_a_constant_schedule_keeps_its_step():
    """Far from the optimum, Adam moves by its step size each time."""
    model, data = mlp(4, 8, 3).double(), blobs()
    options = {"family": "dirac", "lr": 1e-6, "epochs": 50}
    for schedule, share in (("constant", 1.0), ("cosine", 0.45)):
        moved = fit(model, data, schedule=schedule, **options).mean["2.bias"] - model[2].bias
        assert moved.abs().tolist() == pytest.approx([50e-6 * share] * 3, rel=0.03)
    with pytest.raises(ObjectiveError, match="schedule must be one of"):
        fit(model, data, schedule="linear")


@pytest.mark.parametrize("how", ["weights", "autocast"])
def test_bfloat16_recovers_the_conjugate_posterior(how):
    problem, seen = LinearProblem(), set()
    problem.model.register_forward_hook(lambda layer, x, output: seen.add(output.dtype))
    if how == "weights":
        problem.model.bfloat16()
    autocast = torch.bfloat16 if how == "autocast" else None
    posterior = problem.fit(autocast=autocast, epochs=600, draws=4)
    assert torch.bfloat16 in seen
    assert posterior.mean["weight"].dtype == torch.float32
    assert problem.mean_error(posterior) < 0.2
    assert problem.sd_error(posterior) < 0.1
    with pytest.raises(ObjectiveError, match="underflow in float16"):
        problem.fit(autocast=torch.float16)


def test_a_padding_row_trains_if_an_output_layer_shares_it():
    model = nn.Sequential(nn.Embedding(3, 4, padding_idx=0), nn.Linear(4, 3, bias=False))
    model[1].weight = model[0].weight
    posterior = fit(model, (torch.tensor([1, 2] * 8), torch.tensor([0, 1] * 8)), epochs=20)
    assert posterior.mean["0.weight"][0].abs().max() > 0.01
