import pytest
import torch


@pytest.fixture(autouse=True)
def same_start():
    """No test depends on which ran before it."""
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off
