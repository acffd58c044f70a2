"""What a user's penalty function expects to be given, so that `fit` and `explain` agree."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from priorwise.errors import ObjectiveError

_SCALE_NAMES = re.compile(r"sigma|std|stddev|sd|scale|s")
_OTHER_PARAMETERS = {
    r"log_?var\w*|lv|log_?sigma_?(2|sq\w*)": "2 * sigma.log()",
    r"log_?(sigma|std|sd|scale)": "sigma.log()",
    r"var|variance|sigma_?(2|sq\w*)": "sigma**2",
    r"rho": "sigma.expm1().log()",
}


def of_mu_and_sigma(function: Callable[..., Any]) -> Callable[[Tensor, Tensor], Any]:
    """A function of `mu` alone is given no `sigma`, even if it has room for an option."""
    of_mu = functools.partial(_call, function, None)  # unlike a lambda, it can be pickled
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):  # torch's own, such as torch.abs
        return of_mu
    leading = [*parameters.values()][:2]
    if any(p.kind == p.VAR_POSITIONAL for p in leading):
        return function
    if len(leading) < 2 or leading[1].kind == leading[1].VAR_KEYWORD:
        return of_mu
    first, second = leading
    if _SCALE_NAMES.fullmatch(first.name) and not _SCALE_NAMES.fullmatch(second.name):
        raise ObjectiveError(
            f"The function takes {first.name!r} first, but a penalty's first argument is the "
            "mean. Wrap it: lambda mu, sigma: function(sigma, mu)."
        )
    for pattern, conversion in _OTHER_PARAMETERS.items():
        if re.fullmatch(pattern, second.name.lower()):
            raise ObjectiveError(
                f"The function takes {second.name!r}, but a penalty's second argument is the "
                f"scale itself. Wrap it: lambda mu, sigma: function(mu, {conversion})."
            )
    if second.default is not second.empty and not _SCALE_NAMES.fullmatch(second.name):
        return of_mu
    if second.kind == second.KEYWORD_ONLY:
        return functools.partial(_call, function, second.name)
    return function


def _call(function: Callable[..., Any], keyword: str | None, mu: Tensor, sigma: Tensor) -> Any:
    return function(mu, **({keyword: sigma} if keyword else {}))
