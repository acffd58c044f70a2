import pytest
import sympy
from calculus import oracles

from priorwise.calculus import MU, SIGMA, U, Z, get_family
from priorwise.errors import ObjectiveError


@pytest.mark.parametrize("name", oracles.POSTERIORS)
def test_a_family_describes_its_scipy_twin(name):
    family, mu, sigma = get_family(name), 1.3, 0.4
    twin, at = oracles.POSTERIORS[name](mu, sigma), {MU: mu, SIGMA: sigma, Z: 0.7}
    assert float(family.entropy.subs(at)) == pytest.approx(twin.entropy())
    density = sympy.exp(family.log_density) / family.weight.diff(Z)
    assert float(density.subs(at)) == pytest.approx(twin.pdf(float(family.weight.subs(at))))
    if not family.multiplicative:
        assert float(family.variance) * sigma**2 == pytest.approx(twin.var())
    for u in (0.1, 0.8) if family.quantile is not None else ():
        assert mu + sigma * float(family.quantile.subs(U, u)) == pytest.approx(twin.ppf(u))


def test_an_unknown_family_suggests_a_known_one():
    with pytest.raises(ObjectiveError, match="Did you mean gaussian"):
        get_family("gausian")
