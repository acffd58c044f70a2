"""PAC-Bayes certificates: a bound on the risk of new data that holds with a stated probability.

Start with `procedure.py`, whose body is the stages of the proof. `bounds` has the inequalities,
`rows` splits the data, `risk` measures what is bounded, and `training` minimises the bound.
"""

from priorwise.certification.certificate import Certificate
from priorwise.certification.procedure import certify

__all__ = ["Certificate", "certify"]
