"""Runs `checks.py` in a process of its own, since a stand-in device cannot be taken out again."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration


@pytest.mark.skipif(
    not torch.cuda.is_available()
    and (
        torch.accelerator.current_accelerator() is not None
        or not hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
    ),
    reason="needs a GPU, or a CPU build of torch that can register a device from Python",
)
def test_the_checks_pass_on_an_accelerator():
    checks = Path(__file__).with_name("checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", checks]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
