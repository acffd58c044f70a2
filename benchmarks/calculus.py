"""Times the calculus on a set of penalties, and `priorwise explain` from a cold start.

    python benchmarks/calculus.py [--cases FILE]

FILE is a JSON list of objects with `penalty`, and optionally `family`, `sigma` and the expected
`verdict`, `reason`, `temperature`, `log_prior`, `repair` and `repair_log_prior`. The exit status
is 1 if any expectation is not met.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import sympy

from priorwise.calculus import MU, SIGMA, THETA, Analysis, analyse, parse

HUBER = "where(abs(mu) < 1, mu**2/2, abs(mu) - 1/2)"
KL = "((mu**2 + sigma**2)/2 - log(sigma) - 1/2)"
CASES = [
    {"penalty": penalty, "family": family, "sigma": sigma, "verdict": verdict}
    for penalty, family, sigma, verdict in [
        (KL, "gaussian", None, "bayesian"),
        (f"beta*{KL}", "gaussian", None, "tempered"),
        (f"max({KL}, 1/2)", "gaussian", None, "not-bayesian"),
        ("lambda*mu**2", "gaussian", None, "not-bayesian"),
        ("abs(mu) + mu**2", "gaussian", None, "not-bayesian"),
        ("log(cosh(mu))", "gaussian", None, "not-bayesian"),
        ("log(1 + mu**2/sigma**2)/2", "gaussian", None, "not-bayesian"),
        ("mu**4 + mu**2*sin(mu)", "gaussian", 0.5, "bayesian"),
        ("mu**2 + mu*exp(-(mu - 1)**2)*cos(3*mu)", "gaussian", 0.5, "bayesian"),
        ("mu**2 + sin(mu)/mu", "gaussian", 0.5, "bayesian"),
        ("mu**2 + exp(cos(mu))", "gaussian", 0.5, "not-bayesian"),
        (HUBER, "laplace", 0.5, "bayesian"),
        (HUBER, "uniform", 1, "bayesian"),
        ("log(cosh(mu))", "logistic", 0.2, "bayesian"),
        ("mu**4 + cos(mu)", "gumbel", 0.5, "bayesian"),
        ("softplus(mu)", "dirac", None, "improper"),
        ("mu**2 + 1/mu", "lognormal", 0.5, "bayesian"),
        ("mu - 3*log(mu)", "gamma", None, "not-bayesian"),
        ("norm(mu[0:3]) + norm(mu[3:8])", "gaussian", None, "not-bayesian"),
        ("norm(mu)**2 + trace(Sigma) - logdet(Sigma)/2", "gaussian", None, "bayesian"),
    ]
]


def agree(found: sympy.Expr | None, expected: str) -> bool:
    """Whether two formulas differ by a constant."""
    if found is None:
        return False
    gap = found - parse(expected, ("mu", "sigma", "theta"))
    points = [(0.3, 0.5), (1.1, 0.9), (2.3, 1.4)]
    values = [float(gap.subs({MU: x, THETA: x, SIGMA: sigma})) for x, sigma in points]
    return max(values) - min(values) < 1e-9


def mistakes(case: dict[str, Any], found: Analysis) -> list[str]:
    formulas = {
        "log_prior": found.log_prior,
        "repair": found.repair and found.repair.closed,
        "repair_log_prior": found.repair_log_prior,
    }
    plain = found.to_dict()
    wrong = [k for k in ("verdict", "reason", "temperature") if case.get(k, plain[k]) != plain[k]]
    return wrong + [k for k, value in formulas.items() if k in case and not agree(value, case[k])]


def timed(
    penalty: str, family: str = "gaussian", sigma: float | None = None
) -> tuple[Analysis, float]:
    sympy.core.cache.clear_cache()
    start = time.perf_counter()
    return analyse(penalty, family, sigma), time.perf_counter() - start


def cold_start() -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "priorwise.cli", "explain", "mu**2/2"]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--cases", type=Path, help="a JSON file of cases, instead of the built-in ones"
    )
    path = parser.parse_args().cases
    seconds, failed = [], 0
    for case in json.loads(path.read_text()) if path else CASES:
        family = case.get("family", "gaussian")
        found, elapsed = timed(case["penalty"], family, case.get("sigma"))
        wrong = mistakes(case, found)
        seconds.append(elapsed)
        failed += bool(wrong)
        note = f"  WRONG {', '.join(wrong)}" if wrong else ""
        print(f"{elapsed:6.3f} s  {found.verdict:13}{family:10}{case['penalty'][:60]}{note}")
    print(f"\n{len(seconds) - failed} of {len(seconds)} cases as expected")
    print(f"median {statistics.median(seconds):.3f} s, slowest {max(seconds):.3f} s")
    print(f"cold start {statistics.median(cold_start() for _ in range(5)):.2f} s (median of 5)")
    for size in (50, 100, 200, 400):
        terms = (f"(mu[{i}]^2+sigma[{i}]^2)/{i + 1}-ln(sigma[{i}])" for i in range(size))
        found, elapsed = timed("+".join(terms))
        print(f"{size} different blocks: {elapsed:.2f} s, {found.verdict}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
