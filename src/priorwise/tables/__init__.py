"""Tables as users have them, turned into arrays. This package never imports torch.

Start with `schema`, which learns each column's role and encodes a DataFrame. It rests on `parser`
(text to numbers and dates), `notation` (the ways of writing those), `cells` and `names`.
The command line also uses `reading` and `grid` (files in), `labelled` (a file's inputs and target)
and `writing` (files out).
"""

from priorwise.tables.schema import Encoded, Schema

__all__ = ["Encoded", "Schema"]
