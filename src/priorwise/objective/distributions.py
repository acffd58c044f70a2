"""What losses and priors both ask of a torch distribution."""

from torch.distributions import Distribution, Independent, constraints


def elementwise(distribution: Distribution) -> Distribution:
    """Without the `Independent` wrappers, which only sum its log-densities."""
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution


def support_of(distribution: Distribution) -> constraints.Constraint:
    """The real line, if it declares none."""
    try:
        return distribution.support or constraints.real
    except NotImplementedError:
        return constraints.real
