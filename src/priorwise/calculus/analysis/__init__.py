"""Real and complex analysis of formulas: limits, singularities, integrals and expectations.

Nothing here knows of verdicts. A function either answers or raises `Undecided`. Start with
`expectation.py`, which computes E_q[f(theta)] with the exact rules of `smoothing.py`.

- `signs.py`: the sign of a constant, and what that assumes of its symbols.
- `piecewise.py`: a formula with kinks, as smooth pieces.
- `asymptotics.py` and `small_scale.py`: limits at infinity, and as sigma tends to 0.
- `singularities.py`: poles, branch points and growth in the complex plane.
- `integrability.py`, `normaliser.py` and `quadrature.py`: whether an integral is finite, and
  its value.
- `identity.py`: whether a formula is constant.
"""
