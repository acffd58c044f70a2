import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from priorwise.calculus import analyse
from priorwise.calculus.formula.deadline import OutOfTime, within
from priorwise.calculus.theorems import verdict
from priorwise.errors import ObjectiveError


def spin(stopped):
    try:
        while True:
            sum(range(100))
    finally:
        stopped.set()


def test_endless_work_is_stopped_even_when_nested_and_off_the_main_thread():
    stopped = threading.Event()
    with ThreadPoolExecutor(1) as pool, pytest.raises(OutOfTime):
        pool.submit(within, 0.3, lambda: within(600, lambda: spin(stopped))).result()
    assert stopped.wait(30)


def test_time_in_which_the_process_does_not_run_is_not_counted():
    assert within(0.25, lambda: time.sleep(0.3)) is None
    with pytest.raises(OutOfTime):  # but waiting does not last for ever
        within(0.005, lambda: [time.sleep(0.01) for _ in range(6000)])


def test_a_verdict_is_undecided_when_time_runs_out(monkeypatch):
    monkeypatch.setattr(verdict, "at_free_scale", lambda *_: spin(threading.Event()))
    found = analyse("mu**2", "laplace", time_limit=0.1)
    assert (found.verdict, found.exact) == ("undecided", False)
    assert "time limit" in found.checks[-1].detail


def test_the_heat_equation_answers_when_the_algebra_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(verdict, "at_free_scale", lambda *_: spin(threading.Event()))
    monkeypatch.setattr(verdict, "_SYMBOLIC_SHARE", 0.001)
    assert analyse("mu**2 - log(sigma)", time_limit=60).reason == "depends-on-scale"


def test_threads_do_not_disturb_each_other():
    penalties = ["log(cosh(mu))", "a*mu**2", "mu**4", "b*mu**2 - exp(-mu**2)"] * 2
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda p: analyse(p, sigma=0.5, time_limit=60), penalties))
    assert together == [analyse(penalty, sigma=0.5, time_limit=60) for penalty in penalties]


def test_a_time_limit_must_be_positive():
    with pytest.raises(ObjectiveError, match="time limit"):
        analyse("mu**2", time_limit=0)
