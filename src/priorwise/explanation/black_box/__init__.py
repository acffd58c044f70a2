"""Audits of penalties that are given as code, so that the calculus has no formula to work on.

Start with `audit`. It wraps the code in a `probe`, and weighs two routes against each other.
`tracing` records the torch operations as a formula for the calculus. `numerical` judges by values
alone: `commutation` measures the temperature, and `limit` finds the prior. Neither is a proof.
"""

from priorwise.explanation.black_box.audit import audit_divergence, audit_function, audit_kls

__all__ = ["audit_divergence", "audit_function", "audit_kls"]
