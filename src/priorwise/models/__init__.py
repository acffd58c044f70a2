"""All that touches the user's module: inspecting it, copying it and running it at given weights.

Start with `replica.py`, which makes the copies that everything else works on. `inspection/` finds
out what kind of model it is, `runners/` runs it, and `statistical.py` is `pw.Model`.
"""
