"""Audits of penalties that are given as code."""

from priorwise.explanation.black_box.audit import audit, audit_kls
from priorwise.explanation.black_box.costly import audit_divergence

__all__ = ["audit", "audit_divergence", "audit_kls"]
