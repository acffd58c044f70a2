"""Finds a distribution exp(-energy) over a few unconstrained numbers, to within Monte Carlo error.

It knows nothing of models or penalties: `engine/exact/` turns a fit into an `Energy`. The
files, in the order of their use:

- `energy` evaluates many points at once, and `tape` does so without autograd's overhead.
- `modes` finds the peaks, and a `whitening` that removes the scales and correlations around each.
- `gaussian` fits the best Gaussian, and tests it by importance sampling.
- `sampling` adapts and runs the chains of `hmc` until they agree.
- `evidence` estimates the normalising constant from draws.
- `linear` needs none of these: it solves a linear model with Gaussian noise in closed form.
"""
