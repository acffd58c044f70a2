import json
import subprocess
import sys
from importlib.metadata import version

import pytest

from priorwise.cli import main


@pytest.fixture
def run(capsys):
    def invoke(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(arguments))
        return ended.value.code, *capsys.readouterr()

    return invoke


def test_explain_prints_the_verdict_and_the_repair(run):
    code, out, _ = run("explain", "mu^2/2")
    assert code == 0
    assert "not-bayesian (depends-on-scale)" in out
    assert "mu**2/2 + sigma**2/2 - log(sigma)" in out


def test_explain_takes_a_name_and_the_rows_and_gives_details_on_request(run):
    _, out, _ = run("explain", "weight", "decay", "1e-4", "--rows", "40000")
    assert out.startswith("For point weights, weight decay stands for the prior Normal(0, 0.5)")
    assert "(iii) one prior" not in out
    assert "(iii) one prior" in run("explain", "L2", "--details")[1]
    found = json.loads(run("explain", "L1", "--rows", "3", "--json")[1])
    assert (found["name"], found["rows"], found["penalty"]) == ("L1", 3, "3*abs(mu)")


def test_options_reach_the_calculus(run):
    _, out, _ = run(
        "explain", "k*mu**4", "--sigma", "1", "--family", "uniform", "--constant", "k=2", "--json"
    )
    found = json.loads(out)
    assert (found["verdict"], found["sigma"], found["unique"]) == ("bayesian", 1, False)
    assert found["log_prior"] == "-2*theta**4 + 4*theta**2"


def test_a_family_can_be_ones_own(run):
    penalty = "mu**2 + sigma**2/6 - log(sigma)"
    _, out, _ = run("explain", penalty, "--density", "max(1 - abs(z), 0)", "--json")
    assert json.loads(out)["verdict"] == "bayesian"


@pytest.mark.parametrize(
    "arguments",
    [("-cos(2*mu)", "--json"), ("--json", "-cos(2*mu)"), ("--json", "--", "-cos(2*mu)")],
)
def test_a_formula_may_begin_with_a_minus_sign(run, arguments):
    assert json.loads(run("explain", *arguments)[1])["penalty"] == "-cos(2*mu)"


def test_brackets_are_not_markup(run):
    assert "theta[0]**2" in run("explain", "mu[0]**2 + mu[1]**2", "--sigma", "1")[1]
    assert "mu[bold]" in run("explain", "mu[bold]")[2]


def test_solve_names_the_functions(run):
    _, out, _ = run("solve", "a(sigma) - b(sigma)*cos(mu)", "--json")
    assert json.loads(out)["functions"]["b"] == "b0*exp(-sigma**2/2)"
    assert (
        r"b_{0} e^{- \frac{\sigma^{2}}{2}}"
        in run("solve", "a(sigma) - b(sigma)*cos(mu)", "--latex")[1]
    )


def test_penalty_derives_the_kl(run):
    _, out, _ = run("penalty", "-abs(theta)/b", "--family", "laplace", "--json")
    found = json.loads(out)
    assert "exp(-abs(mu)/sigma)" in found["penalty"]["closed"]
    assert (found["proper"], found["conditions"]) == (True, ["b > 0"])
    assert "E[log(theta**2 + 1)]" in run("penalty", "-log(1 + theta**2)")[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("explain", "mu**2 + sigmaa"), "Did you mean sigma"),
        (("explain", "mu**2", "--family", "gausian"), "Did you mean gaussian"),
        (("explain", "mu**2", "--sigma", "-1"), "positive number"),
        (("explain", "mu**2", "--constant", "k"), "NAME=VALUE"),
        (("explain", "mu**2", "--jsn"), "no option --jsn"),
        (("explain", "mu", "+", "1"), "in quotes"),
        (("explain", "mu", "--family", "laplace", "--density", "1"), "only one"),
        (("explain", "laso"), "Did you mean L1"),
        (("explain",), "Missing argument"),
        (("solve", "mu**2"), "no unknown function"),
        (("penalty", "-exp(theta**4)"), "diverges"),
        (("penalty", "mu**2"), "in theta"),
    ],
)
def test_errors_go_to_stderr_without_a_traceback(run, arguments, words):
    code, out, err = run(*arguments)
    assert (code, out) == (2, "")
    assert words in err


def test_version(run):
    assert run("--version")[:2] == (0, f"priorwise {version('priorwise')}\n")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], {"sympy", "torch"}), (["explain", "L1"], {"torch", "numpy", "scipy"})],
)
def test_commands_import_only_what_they_need(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "priorwise.cli", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & unwanted
