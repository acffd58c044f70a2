"""The inequalities behind a certificate. Every risk here lies between 0 and 1.

kl(a, b) is the KL divergence between coins that show heads with probabilities a and b.
"""

import math

import numpy as np
from scipy import special

_BISECTIONS = 60
_STAKES = 1 - np.array([1e-3, 0.03, 0.15, 0.4, 0.7, 0.85, 0.95])


def kl_inverse(risk: float, budget: float) -> float:
    """The largest b with kl(risk, b) <= budget, rounded up.

    >>> round(kl_inverse(0.0, math.log(2)), 6)
    0.5
    """
    low, high = min(risk, 1.0), 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        kl = special.rel_entr(risk, middle) + special.rel_entr(1 - risk, 1 - middle)
        low, high = (middle, high) if kl <= budget else (low, middle)
    return high


def pac_bayes_bound(risk: float, kl: float, rows: int, delta: float) -> float:
    """The PAC-Bayes-kl bound (Seeger, 2002; Maurer, 2004) on the true risk of a draw from q.

    With probability 1 - delta over independent rows that the prior has not seen, every q has

        kl(its risk on the rows, its true risk) <= (KL(q, prior) + log(2 sqrt(rows) / delta)) / rows
    """
    return kl_inverse(risk, (kl + math.log(2 * math.sqrt(rows) / delta)) / rows)


def factor_of_bound(risk: float, bound: float) -> float:
    """The factor at which  summed risk + factor * KL  has the same descent direction as the bound.

    It is the ratio of the bound's derivatives in its two terms: 1 / (logit bound - logit risk).
    """
    return float(1 / (special.logit(bound) - special.logit(risk)))


def mean_bound(values: np.ndarray, delta: float) -> float:
    """A bound, with probability 1 - delta, on the average expectation m of independent `values`.

    They need not have the same distribution. For a stake s below 1, independence and the inequality
    of the means give E prod(1 - s x) <= (1 - s m)**len(values), and Markov's inequality turns that
    into a bound on m. The best of a few stakes is taken, and each pays its share of delta. Unlike
    Hoeffding's, this bound gains from values that vary little, as the means of batches do.
    """
    logs = np.log1p(-np.outer(_STAKES, values)).mean(1)
    logs += math.log(delta / len(_STAKES)) / len(values)
    return min(1.0, float((-np.expm1(logs) / _STAKES).min()))


def held_out_bound(risk: float, rows: int, delta: float, *, is_binary: bool) -> float:
    """A bound on the true risk of one predictor that was fixed before it met the rows.

    It is the exact binomial tail if each row's risk is 0 or 1, and otherwise Chernoff's bound.
    """
    if not is_binary:
        return kl_inverse(risk, -math.log(delta) / rows)
    errors = math.ceil(risk * rows - 1e-6)
    if errors >= rows:
        return 1.0
    return float(special.betaincinv(errors + 1, rows - errors, 1 - delta))
