"""The objective of a fit, E_q[loss] + factor * penalty(q), minimised over q in a family.

Each choice is a small torch object, and has a package whose base class says how to add another:

- `losses`: what one example costs.
- `penalties` and `divergences`: what the posterior costs, often as its distance from a prior.
- `priors`: a log-density for each weight.
- `families`: the distributions that the posterior may be.

Read `block` first. It holds the posterior that all of these work on. Code outside this package
asks the objects what it needs to know, and never tests their types.
"""
