"""Audits of penalties that are given as code."""

from priorwise.explanation.black_box.audit import audit, audit_kls

__all__ = ["audit", "audit_kls"]
