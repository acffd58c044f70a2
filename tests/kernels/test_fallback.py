"""Where the JIT cannot run, torch does."""

import functools
from unittest import mock

import pytest
import torch
from problems import LinearProblem, fit, mlp

from priorwise.kernels import jit


@pytest.mark.parametrize(
    ("call", "error"),
    [("check_jit_execution", PermissionError), ("create_mcjit_compiler", RuntimeError)],
)
def test_training_goes_on_without_the_jit(call, error, monkeypatch):
    monkeypatch.setattr(jit.llvm, call, mock.Mock(side_effect=error))
    monkeypatch.setattr(jit, "_jit_runs", jit._jit_runs.__wrapped__)
    monkeypatch.delattr(jit.MachineCode, "run")
    problem = LinearProblem()
    assert problem.mean_error(problem.fit(epochs=300)) < 0.1


def test_a_kernel_that_llvm_refuses_runs_as_torch_operations(monkeypatch):
    monkeypatch.setattr(jit, "compile_kernel", jit.compile_kernel.__wrapped__)
    monkeypatch.setattr(jit, "emit_module", lambda *args, **kwargs: "not a module")
    problem = LinearProblem()
    assert problem.mean_error(problem.fit(epochs=300)) < 0.1


def test_without_openmp_one_thread_computes_the_same(monkeypatch):
    """As on Windows, where a process cannot open itself as a library."""
    x = torch.randn(8, 256)

    def trained():
        torch.manual_seed(0)
        return fit(mlp(256, 64, 1), (x, x[:, 0]), epochs=3).mean

    expected = trained()
    monkeypatch.setattr(jit, "compile_kernel", jit.compile_kernel.__wrapped__)
    with mock.patch.object(jit.ctypes, "CDLL", side_effect=TypeError):
        monkeypatch.setattr(jit, "_openmp", functools.cache(jit._openmp.__wrapped__))
        assert jit._openmp() is None
    monkeypatch.setattr(jit.torch, "get_num_threads", lambda: 2)
    torch.testing.assert_close(trained(), expected)
