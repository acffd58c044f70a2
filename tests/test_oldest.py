"""Every dependency has a lower bound that `make test-oldest` can install."""

import oldest
from packaging.requirements import Requirement
from packaging.version import Version


def test_each_dependency_is_held_at_its_lower_bound():
    pins = dict(each.split("==") for each in oldest.constraints())
    for needed in map(Requirement, oldest.PROJECT["dependencies"]):
        assert pins[needed.name] in needed.specifier
    assert {"transformers", "lightning", "arviz"} <= pins.keys()
    assert Version(pins["typer"]) >= Version("0.16")  # before it, today's click breaks --help
