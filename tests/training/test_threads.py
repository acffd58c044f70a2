import pytest
import torch
from problems import blobs, fit, mlp


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("width", "expected"), [(8, 1), (2_000, 2)])
def test_only_a_small_network_runs_on_one_thread(two_threads, width, expected):
    seen = []

    def fail(state):
        seen.append(torch.get_num_threads())
        raise OSError

    with pytest.raises(OSError):
        fit(mlp(4, width, 3), blobs(), callbacks=fail)
    assert seen == [expected]
    assert torch.get_num_threads() == 2
