import pytest

from priorwise._util.patterns import assign
from priorwise.errors import ObjectiveError

NAMES = {name: [name] for name in ("body.0.weight", "body.0.bias", "head.bias")}
NAMES["table.weight"] = ["table.weight", "head.weight"]


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ({"body": 1}, [1, 1, None, None]),
        ({"head": 1}, [None, None, 1, 1]),
        ({"*": 1, "*.bias": 2}, [1, 2, 2, 1]),
        ({"*.bias": 2, "*": 1}, [1, 2, 2, 1]),
        ({"body.*": 1, "*.bias": 2}, [1, 1, 2, None]),
        ({"*.bias": 1, "*.weight": 2, "*": 3}, [2, 1, 1, 2]),
    ],
)
def test_the_narrower_and_then_the_earlier_pattern_wins(choices, expected):
    assert [assign(choices, NAMES).get(name) for name in NAMES] == expected


def test_a_pattern_with_no_effect_is_an_error():
    with pytest.raises(ObjectiveError, match="taken by another"):
        assign({"body": 1, "body.0": 2}, NAMES)
    with pytest.raises(ObjectiveError, match="matches no"):
        assign({"bod": 1}, NAMES)
