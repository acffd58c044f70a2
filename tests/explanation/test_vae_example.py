import runpy
from pathlib import Path

import pytest


def test_the_repaired_objective_is_the_evidence_bound(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "vae.py"))["main"](epochs=3)
    lines = capsys.readouterr().out.splitlines()
    original, repaired = (
        [float(word) for word in next(x for x in lines if x.startswith(name)).split()[2:]]
        for name in ("the penalty", "its repair")
    )
    assert repaired[0] == pytest.approx(repaired[1], abs=0.1)
    assert repaired[1] < repaired[2]
    assert abs(original[0] - original[1]) > 1
