"""How a rank joins the others, with torch's calls mocked."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from priorwise.engine.distributed.processes import Processes
from priorwise.errors import ObjectiveError


def test_a_model_on_the_host_starts_the_hosts_backend(monkeypatch):
    start = mock.create_autospec(dist.init_process_group)
    monkeypatch.setattr(dist, "init_process_group", start)
    monkeypatch.setattr(dist, "is_torchelastic_launched", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 1)
    Processes.join(None, torch.device("cpu"))
    assert start.call_args.args == ("gloo",)


def test_ranks_that_draw_unlike_numbers_are_refused(monkeypatch):
    processes = Processes("ddp", size=2)
    monkeypatch.setattr(Processes, "gather", lambda _, value: [value, value])
    processes.check_draws()
    monkeypatch.setattr(Processes, "gather", lambda _, value: [value, value[::-1]])
    with pytest.raises(ObjectiveError, match="unlike GPUs"):
        processes.check_draws()


def test_a_group_of_hosts_leaves_the_device_alone(monkeypatch):
    reduce = mock.create_autospec(dist.all_reduce)
    monkeypatch.setattr(dist, "all_reduce", reduce)
    processes = Processes("fsdp", size=2, device=torch.device("meta"))  # which cannot be read
    assert processes.largest(3, -3, group="hosts") == [3, -3]
    assert reduce.call_args.args[2] == "hosts"
