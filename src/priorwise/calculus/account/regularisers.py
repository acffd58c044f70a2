"""Well-known regularisers by name, such as "weight decay" or "L1 1e-4"."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from priorwise.calculus.formula.parser import read_constants
from priorwise.errors import FormulaError

_KL = "(mu**2 + sigma**2 - 1)/2 - log(sigma)"
_NUMBER = re.compile(r"(?<![\w.])(?<!l2,)(?<!\bl-)-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?(?![\w.])")
_VARIABLE = re.compile(r"\b(mu|sigma|theta)\b")
_FILLER = re.compile(r"\b(regulari[sz]\w*|penalt(y|ies)|loss|norm|term|the|an?|of|with|lambda)\b")


@dataclass(frozen=True)
class Regulariser:
    """A regulariser's names and formula. The first of its `constants` is its coefficient."""

    name: str
    other_names: tuple[str, ...]
    formula: str
    constants: Mapping[str, float] = field(default_factory=lambda: {"lambda": 1})
    remark: str = ""
    groups: str | None = None  # how `pw.Grouped` applies it to a model
    # The penalty for a whole model, where that is no formula. It has a {precision} or {scale}.
    code: str = ""
    assumed: tuple[str, ...] = ()  # the constants to which the user gave no value


REGULARISERS = (
    Regulariser(
        "weight decay",
        ("wd",),
        "lambda*mu**2/2",
        remark="Its lambda is the weight_decay of PyTorch's SGD and Adam, but not of AdamW.",
    ),
    Regulariser("L2", ("ridge", "ridge regression", "Tikhonov"), "lambda*mu**2"),
    Regulariser("L1", ("lasso", "lasso regression"), "lambda*abs(mu)"),
    Regulariser(
        "elastic net",
        ("L1-L2",),
        "lambda*(l1_ratio*abs(mu) + (1 - l1_ratio)*mu**2/2)",
        {"lambda": 1, "l1_ratio": 0.5},
    ),
    Regulariser(
        "L2-SP",
        ("L2 starting point",),
        "lambda*(mu - anchor)**2/2",
        {"lambda": 1, "anchor": 1},
        "The anchor is a weight's pretrained value, which the code takes from the model.",
        code="pw.KL(pw.priors.Pretrained(model, scale={scale}))",
    ),
    Regulariser(
        "EWC",
        ("elastic weight consolidation",),
        "lambda*fisher*(mu - anchor)**2/2",
        {"lambda": 1, "fisher": 1, "anchor": 1},
        "The anchor is a weight's value after the earlier task. In the code, fisher holds each "
        "parameter's Fisher information by name, and 0.01 keeps the prior proper where that is 0.",
        code="{{name: pw.KL(torch.distributions.Normal(\n        weight.detach().clone(), "
        "({precision} * fisher[name] + 0.01).rsqrt()))\n"
        "    for name, weight in model.named_parameters()}}",
    ),
    Regulariser(
        "group lasso",
        ("group sparsity", "L21", "L2,1"),
        "lambda*norm(mu)",
        remark="In the code, a group is all the inputs of one unit.",
        groups="rows",
    ),
    Regulariser("fused lasso", ("total variation", "TV"), "lambda*abs(mu[0] - mu[1])"),
    Regulariser("L0", (), "lambda*where(mu == 0, 0, 1)"),
    Regulariser("capped L1", (), "lambda*min(abs(mu), cap)", {"lambda": 1, "cap": 1}),
    Regulariser(
        "MCP",
        ("minimax concave",),
        "where(abs(mu) < a*lambda, lambda*abs(mu) - mu**2/(2*a), a*lambda**2/2)",
        {"lambda": 1, "a": 3},
    ),
    Regulariser(
        "SCAD",
        ("smoothly clipped absolute deviation",),
        "piecewise(abs(mu) < lambda, lambda*abs(mu), abs(mu) < a*lambda, "
        "(2*a*lambda*abs(mu) - mu**2 - lambda**2)/(2*(a - 1)), (a + 1)*lambda**2/2)",
        {"lambda": 1, "a": 3.7},
    ),
    Regulariser(
        "Huber",
        ("smooth L1",),
        "lambda*where(abs(mu) < delta, mu**2/2, delta*(abs(mu) - delta/2))",
        {"lambda": 1, "delta": 1},
    ),
    Regulariser("log-cosh", (), "lambda*log(cosh(mu))"),
    Regulariser(
        "cosine quantisation",
        ("cosine", "periodic"),
        "-lambda*cos(2*pi*mu/tau)",
        {"lambda": 1, "tau": 1},
        "It pulls weights towards multiples of tau.",
    ),
    Regulariser(
        "damped cosine quantisation",
        ("damped cosine", "cosine quantisation, damped"),
        f"{_KL} - lambda*exp(-2*pi**2*sigma**2/tau**2)*cos(2*pi*mu/tau)",
        {"lambda": 1, "tau": 1},
    ),
    Regulariser("VAE", ("KL", "KL divergence", "Gaussian KL"), f"lambda*({_KL})"),
    Regulariser("beta-VAE", (), f"beta*({_KL})", {"beta": 4}),
    Regulariser("free bits", (), f"max({_KL}, nats)", {"nats": 0.5}),
    Regulariser(
        "variational dropout",
        ("sparse variational dropout", "sparse VD"),
        "lambda*(log(1 + mu**2/sigma**2)/2"
        " - 0.63576*sigmoid(1.8732 + 1.48695*log(sigma**2/mu**2)))",
        remark="Its formula is a fitted approximation to the KL to the log-uniform prior.",
    ),
    Regulariser(
        "Wasserstein",
        ("squared Wasserstein distance", "squared Wasserstein", "Wasserstein distance", "W2"),
        "lambda*(mu**2 + (sigma - 1)**2)",
        remark="It is the squared distance to a standard Gaussian.",
    ),
)


def _key(name: str) -> str:
    """The name without its case, punctuation, plurals and words such as "regularisation"."""
    words = _FILLER.sub(" ", re.sub(r"[^a-z0-9]+", " ", name.lower().replace("β", "beta")))
    return "".join(word.removesuffix("s") for word in words.replace("iz", "is").split())


_BY_KEY = {_key(name): known for known in REGULARISERS for name in (known.name, *known.other_names)}
# The nearest name would mislead for these.
_NOT_PENALTIES = {
    "AdamW": "it shrinks the weights apart from the gradient. For SGD's and Adam's weight_decay, "
    "ask about weight decay",
    "Dropout": "it adds noise to the units. For the penalty of the same name, ask about "
    "variational dropout",
    "Label smoothing": "it changes the labels. Use pw.losses.Categorical(label_smoothing=0.1)",
}


def is_name(text: str) -> bool:
    """Whether the text is meant as a name, since it has words but no variable of a formula."""
    text = _NUMBER.sub("", text.lower())
    if not re.search(r"[a-z]", text) or _VARIABLE.search(text):
        return False
    return _key(text) in _BY_KEY or not re.search(r"[/^+\[(\\|]|\*\*", text)


def find_regulariser(
    text: object, constants: Mapping[str, float] | None = None
) -> Regulariser | None:
    """The regulariser that the text names, with the user's constants. None for a formula.

    >>> find_regulariser("Weight_Decay=1e-4").constants
    {'lambda': 0.0001}
    """
    if not isinstance(text, str) or not is_name(text):
        return None
    numbers, key = _NUMBER.findall(text.lower()), _key(_NUMBER.sub(" ", text.lower()))
    if key not in _BY_KEY:
        if set(re.findall(r"[A-Za-z_]\w*", _NUMBER.sub("", text))) <= {"pi", *(constants or ())}:
            return None
        raise _unknown(text, key)
    known, given = _BY_KEY[key], dict(constants or {})
    read_constants(given)
    coefficient, names = next(iter(known.constants)), " and ".join(known.constants)
    if stray := sorted(set(given) - set(known.constants)):
        raise FormulaError(f"{known.name} has no constant {stray[0]!r}. It has {names}.")
    if len(numbers) + (coefficient in given) > 1:
        raise FormulaError(
            f"Give {known.name} one number, its {coefficient}. Other values go in `constants`."
        )
    if numbers:
        given[coefficient] = float(numbers[0])
    if not given.get(coefficient, 1) > 0:
        raise FormulaError(f"The {coefficient} of {known.name} must be above 0.")
    assumed = tuple(name for name in known.constants if name not in given)
    return replace(known, constants={**known.constants, **given}, assumed=assumed)


def _unknown(text: str, key: str) -> FormulaError:
    for method, reason in _NOT_PENALTIES.items():
        if key.startswith(_key(method)):
            return FormulaError(f"{method} adds no penalty, so it has no prior: {reason}.")
    nearest = difflib.get_close_matches(key, _BY_KEY, 1, 0.7)
    nearest = nearest or [known for known in _BY_KEY if len(key) > 3 and key in known]
    hint = f" Did you mean {_BY_KEY[nearest[0]].name}?" if nearest else ""
    return FormulaError(
        f"No regulariser is called {text.strip()!r}.{hint} Write a formula in mu and sigma, such "
        f"as mu**2/2, or one of these names: {', '.join(known.name for known in REGULARISERS)}."
    )
