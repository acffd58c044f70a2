"""The stage that solves a statistical model outright, in place of training it.

Among all distributions, the objective with a KL has one minimiser:

    q(w) proportional to  prior(w) * exp(-loss(w) / factor)

Start at `stage`, which decides whether a job is one for it and picks the method. `target` writes
that density, `conjugate` and `general` apply the solvers of `priorwise.exact` to it, and `result`
makes a posterior of their answer.
"""
