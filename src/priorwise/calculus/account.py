"""The theorem's conditions, each with what was found, in words."""

from priorwise.calculus.analysis import Check
from priorwise.calculus.families import Family
from priorwise.calculus.finding import Refusal
from priorwise.calculus.question import Question
from priorwise.calculus.symbols import constants_of

_NAMES = {
    "grows-too-fast": "(i) growth",
    "too-rough": "(ii) smoothness",
    "depends-on-scale": "(iii) one prior",
}
_INTEGRAL = {
    True: "the prior has a finite integral",
    False: "the prior's integral is infinite",
    None: "whether the prior has a finite integral is unknown",
}


def assumption(family: Family) -> Check:
    name = "assumption 1"
    if family.caveat:
        return Check(name, False, f"{family.caveat}; candidates are checked directly instead")
    if family.invertible is None:
        return Check(name, None, "whether the characteristic function has zeros is unknown")
    transform = "Mellin" if family.multiplicative else "Fourier"
    return Check(
        name, True, f"a smooth, light-tailed density whose {transform} transform is never 0"
    )


def of_prior(question: Question, proved: bool, proper: bool | None) -> tuple[Check, ...]:
    growth, smoothness, scale = _NAMES.values()
    how = "exactly" if proved else "to within the residual"
    free = question.sigma is None
    return (
        assumption(question.family),
        Check(growth, True, "the log-prior has an expectation"),
        Check(smoothness, True, f"the prior's KL gives the penalty back {how}"),
        Check(scale, True, "the same prior serves every sigma" if free else "there is one scale"),
        Check("(iv) integral", proper, _INTEGRAL[proper]),
    )


def of_refusal(question: Question, refusal: Refusal) -> tuple[Check, ...]:
    checks = [assumption(question.family)]
    for reason, name in _NAMES.items():
        if reason == refusal.reason:
            return (*checks, Check(name, False, refusal.detail))
        checks.append(Check(name, True, "no obstacle was found"))
    return tuple(checks)


def of_doubt(question: Question, doubt: str) -> tuple[Check, ...]:
    if constants_of(question.penalty):
        doubt += "; values for the constants may settle it"
    return assumption(question.family), Check("(i) to (iii)", None, doubt)
