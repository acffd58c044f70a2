"""Tables as users have them: files, the roles of columns, and cells. It never imports torch."""

from priorwise.tables.schema import Encoded, Schema

__all__ = ["Encoded", "Schema"]
