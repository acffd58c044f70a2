"""Where the JIT cannot run, torch does."""

from unittest import mock

import pytest
from problems import LinearProblem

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
