import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from priorwise.calculus import FUNCTIONS, MU, SIGMA, THETA, parse, to_text
from priorwise.errors import FormulaError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mu^2/2 + 1", MU**2 / 2 + 1),
        ("-mu^2", -(MU**2)),
        ("0.1*mu + 2.5e-3", MU / 10 + sympy.Rational(1, 400)),
        ("0.3333333333333333*mu", MU / 3),
        ("  mu\n + sigma\t", MU + SIGMA),
        ("ln(sigma) - log1p(mu**2)", sympy.log(SIGMA) - sympy.log(1 + MU**2)),
        ("e^(-mu)", sympy.exp(-MU)),
        ("pow(mu, 3) + square(sigma)", MU**3 + SIGMA**2),
        ("clip(mu, -1, 2)", sympy.Min(2, sympy.Max(MU, -1))),
        ("log2(sigma)", sympy.log(SIGMA) / sympy.log(2)),
        ("relu(mu)", sympy.Max(MU, 0)),
        ("where(0 < mu < 1, 2, 3)", sympy.Piecewise((2, (MU > 0) & (MU < 1)), (3, True))),
        ("zeta(2)*E1(sigma)", sympy.pi**2 / 6 * sympy.expint(1, SIGMA)),
    ],
)
def test_formulas_are_read_exactly(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    "name", ["lambda", "beta", "gamma", "E", "N", "I", "S", "sigma0", "mu_p", "e", "clip"]
)
def test_names_that_python_or_sympy_reserve_are_ordinary(name):
    assert parse(f"{name}*mu", constants={name: 0.5}) == MU / 2
    assert parse(f"{name}*mu", free_constants=True) == sympy.Symbol(name, real=True) * MU


@pytest.mark.parametrize(
    ("text", "marked", "words"),
    [
        ("mu^2 + sigmaa", "sigmaa", "Did you mean sigma"),
        ("mu^2^1 + sgima", "sgima", "Did you mean sigma"),
        ("lambda*theta", "theta", "in mu and sigma"),
        ("1 + lgo(mu)", "lgo(mu)", "Did you mean log"),
        ("mu + * 2", "* 2", "cannot be read"),
        ("log(mu", "(mu", "never closed"),
        ("mu + exp", "exp", "is a function"),
        ("mu + sin(1, 2)", "sin(1, 2)", "takes 1"),
        ("mu + 1/(2 - 2)", "2 - 2)", "divides by zero"),
        ("mu + log(-1)", "log(-1)", "not a finite real"),
        ("mu + 2j", "2j", "real decimals"),
        ("1 + (mu > 0)", "mu > 0)", "inside where"),
        ("where(mu, 1, 2)", "where(mu, 1, 2)", "give a comparison"),
        ("mu[-1]", "-1]", "An index"),
        ("1 + np.abs(mu)", "np.abs(mu)", "no dot"),
        ("2*\u03bb", "\u03bb", "Write it as lambda"),
        ("2*\\mu", "\\mu", "not LaTeX"),
        ("2*sum(mu**2)", "sum(mu**2)", "one weight's term"),
        ("mu $ 2", "$ 2", "no meaning"),
    ],
)
def test_an_error_points_at_its_place(text, marked, words):
    with pytest.raises(FormulaError, match=words) as caught:
        parse(text, free_constants=True)
    *_, line, caret = str(caught.value).splitlines()
    assert line[caret.index("^") :] == marked


def test_an_unknown_name_is_an_error_unless_constants_are_free():
    with pytest.raises(FormulaError, match="Unknown name 'k'"):
        parse("k*mu")


@pytest.mark.parametrize("constants", [{"a": float("nan")}, {"a": "1"}, {"a": None}, {"mu": 1}])
def test_constants_must_be_finite_numbers_with_names_of_their_own(constants):
    with pytest.raises(FormulaError):
        parse("mu", constants=constants)


@pytest.mark.parametrize(
    "text",
    [
        "mu.real",
        "(1).__class__",
        "__import__(mu)",
        "[mu for mu in mu]",
        "lambda: 1",
        "print(1)",
        "sin(x=1)",
        "'mu'",
        "mu if mu else 1",
        "True",
        "",
    ],
)
def test_python_that_is_not_arithmetic_is_refused(text):
    with pytest.raises(FormulaError):
        parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9",
        "mu**101",
        "pow(9, pow(9, 9))",
        "((mu + 1)**20 + 1)**20",
        "(1e200*mu)**50",
        "1e999999999",
        "exp(exp(exp(10)))",
        "exp(1e9*log(7))",
        "2**(mu + 1e9)",
        "gamma(1e9)",
        "zeta(1e9)",
        "polygamma(1e9, mu)",
        "*".join(["1e200"] * 9),
        "sin(" * 60 + "mu" + ")" * 60,
        "(" * 500 + "mu" + ")" * 500,
        "-" * 15_000 + "mu",
        "mu + " * 5000 + "1",
    ],
    ids=lambda text: text[:20],
)
def test_formulas_past_a_limit_are_refused(text):
    with pytest.raises(FormulaError):
        parse(text)


def test_a_long_flat_sum_is_within_the_limits():
    assert len(parse(" + ".join(f"mu[{i}]**2" for i in range(1000))).args) == 1000


def test_blocks_are_written_with_indices_and_norms():
    assert parse("Sigma[1, 0]") == parse("Sigma[0, 1]")
    assert (
        parse("norm(mu[0:2])") == parse("sqrt(mu[0]**2 + mu[1]**2)") == parse("norm(mu[0], mu[1])")
    )
    assert parse("theta", ("theta",)) == THETA
    for text in ("norm(mu)", "log(det(Sigma))", "trace(Sigma)", "Sigma[0, 1]*sigma[2]"):
        assert to_text(parse(text)) == text


def _grow(parts):
    unary = sorted(n for n, f in FUNCTIONS.items() if f.fewest == 1 and n not in ("zeta", "gamma"))
    shapes = [
        "({}) + ({})",
        "({}) - ({})",
        "({})*({})",
        "({})/({})",
        "max({}, {})",
        "where(mu < sigma or mu > 2, {}, {})",
    ]
    return st.one_of(
        st.builds("{}({})".format, st.sampled_from(unary), parts),
        st.builds("({})**{}".format, parts, st.sampled_from(["2", "-1", "0.5", "-1.5", "sigma"])),
        st.builds(str.format, st.sampled_from(shapes), parts, parts),
    )


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.recursive(
        st.sampled_from(["mu", "sigma", "2", "-3", "0.7", "0.123456789", "pi"]), _grow, max_leaves=6
    )
)
def test_printing_then_parsing_changes_nothing(text):
    try:
        expression = parse(text)
    except FormulaError:
        return
    assert parse(to_text(expression)) == expression
