"""How rows are dealt into folds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from priorwise.tables import Encoded
from priorwise.tabular.folds import Rows


def dealt(table):
    inputs = Encoded(table[:, :1], np.empty((len(table), 0), int))
    return Rows.deal(inputs, table[:, 1], np.ones(len(table)), 4, np.random.default_rng(0))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2)), max_size=40), st.randoms())
def test_every_row_keeps_its_share_whatever_the_order(cells, random):
    cells = [(-1, 0), (-2, 1), *cells]
    rows = dealt(np.array(cells, float))
    shuffled = dealt(np.array(random.sample(cells, len(cells)), float))
    assert (rows.member_weights() == shuffled.member_weights()).all()
    assert (rows.inputs.numbers == shuffled.inputs.numbers).all()
    assert ((rows.member_weights() == 0).sum(0) == 1).all()
    assert np.ptp(np.bincount(rows.fold)) <= 1
    for x, y in set(cells):
        own = rows.weight[(rows.inputs.numbers[:, 0] == x) & (rows.target == y)]
        assert own.sum() / rows.weight.sum() == pytest.approx(cells.count((x, y)) / len(cells))
