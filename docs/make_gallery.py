"""Writes gallery.md by running the calculus: python docs/make_gallery.py"""

from pathlib import Path

from priorwise.calculus import REGULARISERS, explain

PAGE = Path(__file__).with_name("gallery.md")
# The same regularisers in other settings: a name, a family, a fixed sigma, and what that shows.
SETTINGS = [
    ("L1", "dirac", None, "Point weights average nothing, so this is the Laplace prior."),
    ("weight decay", "gaussian", 0.1, "The terms that it lacks are constant once sigma is."),
    ("Huber", "gaussian", 0.5, "One continuous derivative is too few for a Gaussian."),
    ("Huber", "laplace", 0.5, "One continuous derivative is enough here."),
    ("log-cosh", "gaussian", 0.5, "It is smooth on the real line, but singular off it."),
]
TEXT = """\
# Gallery

[`explain`](auditing.md) knows these regularisers by name. Case, hyphens and plurals do not matter.
A number beside the name, as in `"L1 1e-4"`, sets the first constant, and `constants=` sets any of
them. `python docs/make_gallery.py` writes this page.

The verdict is for Gaussian posteriors, and [the calculus](calculus.md#from-a-penalty-to-a-prior)
explains each one. Ask `explain` for the prior to train with.

| Name | Formula | Constants other than 1 | Verdict or reason for refusal |
|---|---|---|---|
{names}

The `anchor` is a weight's earlier value, and `fisher` is its Fisher information.

## The family and the scale matter

| Name | Family | Fixed `sigma` | Verdict | Why |
|---|---|---|---|---|
{settings}
"""


def table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def render() -> str:
    names, settings = [], []
    for known in REGULARISERS:
        name = " or ".join([known.name, *known.other_names[:1]])
        constants = [f"{key} = {value:g}" for key, value in known.constants.items() if value != 1]
        found = explain(known.name, time_limit=120).analysis
        verdict = found.reason or found.verdict
        names.append([name, f"`{known.formula}`", ", ".join(constants), f"`{verdict}`"])
    for name, family, sigma, why in SETTINGS:
        verdict = explain(name, family, sigma, time_limit=120).analysis.verdict
        settings.append([name, family, str(sigma or ""), f"`{verdict}`", why])
    return TEXT.format(names=table(names), settings=table(settings))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
