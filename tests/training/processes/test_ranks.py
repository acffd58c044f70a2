"""Two real processes, on gloo over the loopback, against one process and against exact answers."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from problems import LinearProblem, blobs, fit, mlp

from priorwise.errors import ObjectiveError

SCRIPT = Path(__file__).with_name("ranks.py")
alone = runpy.run_path(str(SCRIPT))


def launch(folder):
    paths = [str(SCRIPT.parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    command = [*launcher, *local, SCRIPT, folder]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=560)


def assert_exact(result, sd):
    problem, (mean, std) = LinearProblem(), result["moments"]
    assert ((mean - problem.mean) / sd).abs().max() < 0.2
    assert (std / sd - 1).abs().max() < 0.12


def assert_same(result, other, tolerance=1e-9):
    torch.testing.assert_close(result, other, rtol=tolerance, atol=tolerance)


def test_two_ranks(tmp_path):
    """One test, since launching the ranks takes longer than any scenario."""
    ended = launch(tmp_path)
    assert (tmp_path / "0.pt").exists(), "\n".join(
        line for line in ended.stderr.splitlines() if "Error" in line or "priorwise" in line
    )
    results, others = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    refusals = results.pop("refusals")
    assert refusals == others.pop("refusals")
    for own in (results, others):
        for key in ("ddp", "fsdp", "sampler", "langevin"):
            del own[key]["history"]
    assert_same(_without_none(results), _without_none(others), 0)

    problem = LinearProblem()
    for key in ("ddp", "fsdp", "sampler"):
        assert_exact(results[key], problem.mean_field_sd)
    assert_exact(results["langevin"], problem.covariance.diagonal().sqrt())
    one_process = alone["conjugate"](None, batch_size=40, epochs=200)
    for key in ("ddp", "sampler"):
        assert results[key]["elbo"] == pytest.approx(one_process["elbo"], abs=0.3)

    for key in ("points ddp", "points fsdp"):
        assert_same(_without_none(results[key]), _without_none(alone["points"](None)))
    for key in ("repelled", "swept"):
        assert_same(_without_none(results[key]), _without_none(alone[key]()))
    for key in ("noisy ddp", "noisy fsdp"):
        assert results[key]["accuracy"] > 0.85
    for mode in ("ddp", "fsdp", "members"):
        assert_same(*_without_none(results[f"resumed {mode}"]), 0)

    assert results["automatic"] == pytest.approx(alone["automatic"](None), rel=0.5)

    assert all(0 < loss < 3 for loss in results["survives"])

    causes = "different data", "factor is 1.0 there and 2.0", "different models", "mean-field"
    causes += "divide evenly", "Cannot write", "different data", "different blocks"
    for message, cause in zip(refusals, causes, strict=True):
        assert cause in message

    assert ended.returncode != 0  # a rank's death ended the job
    assert not (tmp_path / "survived").exists()


def _without_none(tree):
    if isinstance(tree, dict):
        return {key: _without_none(value) for key, value in tree.items()}
    return [*map(_without_none, tree)] if isinstance(tree, list) else 0 if tree is None else tree


def test_outside_a_launcher_there_is_one_process():
    assert fit(mlp(4, 3), blobs(), distributed="fsdp", epochs=1).elbo is not None
    with pytest.raises(ObjectiveError, match="distributed must be False or one of"):
        fit(mlp(4, 3), blobs(), distributed="zero")
