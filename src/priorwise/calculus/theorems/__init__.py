"""The theorems that link penalties and priors, applied to formulas.

Start with `verdict.py`, whose `analyse` poses a `question.py`, chooses the theorem, and turns its
answer (`findings.py`) into what the user sees (`results.py`).

- `fixed_scale.py`: Theorem 1. At one scale, the log-prior is a deconvolution of the penalty.
- `free_scale.py`: Corollary 1. One prior must serve every scale.
- `smoothness.py`: Condition (ii) and Proposition 2. A KL is as smooth as the family makes it.
- `several_weights.py`: Proposition 1. A sum of penalties gives a product of priors.
- `divergence.py`: the way back, from a prior to its KL.
- `templates.py`: the functions of the scale that make a penalty a KL.
"""
