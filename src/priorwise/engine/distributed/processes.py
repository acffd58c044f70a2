"""The processes that share a fit, and what they say to each other."""

import atexit
import contextlib
import datetime
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from priorwise._util.trees import to_device
from priorwise.errors import FileError, ObjectiveError
from priorwise.models.replica import replicate, trainable

MODES = ("ddp", "fsdp", "members")
_PATIENCE = datetime.timedelta(minutes=10)  # for a rank that lives but no longer answers
_COMPARED_DRAWS = 2**22  # more than any GPU draws at once
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Processes:
    """The ranks that share a fit, and their collectives, which return at once in a lone process.

    Every rank must make the same calls in the same order.
    """

    mode: str | None = None
    rank: int = 0
    size: int = 1
    device: torch.device = _HOST

    @classmethod
    def join(cls, mode: Any, device: torch.device, default: str = "ddp") -> "Processes":
        """Joins the other ranks, for `distributed` as `fit` takes it, and a model on `device`."""
        if not (mode is None or isinstance(mode, bool) or mode in MODES):
            raise ObjectiveError(f"distributed must be False or one of {MODES}, not {mode!r}.")
        launched = dist.is_available() and (
            dist.is_initialized() or dist.is_torchelastic_launched()
        )
        if mode is False or not launched:
            return cls()
        mode = mode if mode in MODES else default
        if mode == "fsdp" and device.type == "cpu" and torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            # Left to itself, torch starts only the backend of the machine's accelerator.
            dist.init_process_group(dist.get_default_backend_for_device(device), timeout=_PATIENCE)
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        if dist.get_world_size() == 1:
            return cls()
        processes = cls(mode, dist.get_rank(), dist.get_world_size(), device)
        if mode == "ddp" and device.type != "cpu":
            processes.check_draws()
        return processes

    def check_draws(self) -> None:
        """Refuses devices that draw unlike numbers from one seed, as unlike GPUs do when large."""
        generator = torch.Generator(self.device).manual_seed(0)
        drawn = torch.rand(_COMPARED_DRAWS, generator=generator, device=self.device)[-16:].tolist()
        if any(other != drawn for other in self.gather(drawn)):
            raise ObjectiveError(
                "The ranks' devices draw different numbers from one seed, as unlike GPUs do, and "
                "distributed='ddp' needs the same weights on all. Use devices of one model, or "
                "distributed='fsdp', in which each rank draws its own rows."
            )

    @property
    def splits_data(self) -> bool:
        return self.mode in ("ddp", "fsdp")

    @property
    def description(self) -> str:
        """What a checkpoint depends on. Under DDP, any number of ranks can resume one."""
        return "unsharded" if self.mode in (None, "ddp") else f"{self.size} ranks ({self.mode})"

    def sum(self, tensor: Tensor) -> Tensor:
        """Adds up a tensor over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, *numbers: int, group: Any = None) -> Sequence[int]:
        """The largest of each number over the ranks. In a `host_group`, no device is waited for."""
        if self.size == 1:
            return numbers
        device = self.device if group is None else _HOST
        tensor = torch.tensor(numbers, dtype=torch.long, device=device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return tensor.tolist()

    def from_first(self, tensor: Tensor) -> Tensor:
        """Gives every rank the first one's tensor, in place."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def stacked(self, tensor: Tensor) -> Tensor:
        """Each rank's tensor, all of one shape, along a new first axis."""
        each = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(each), tensor.contiguous())
        return each

    def gather(self, value: Any, group: Any = None) -> list[Any]:
        """Each rank's plain data, with any tensors on the host."""
        if self.size == 1:
            return [value]
        each: list[Any] = [None] * self.size
        dist.all_gather_object(each, to_device(value, _HOST), group)
        return each

    def host_group(self) -> Any:
        """A process group in which the hosts speak to each other, while their devices work on."""
        return dist.new_group(backend="gloo", timeout=_PATIENCE)

    def patient_group(self) -> Any:
        """A process group for ranks that work apart and then meet. A death still ends the wait."""
        return dist.new_group(backend="gloo", timeout=datetime.timedelta(days=20))

    def gather_at_first(self, value: Mapping[str, Any], alike: Sequence[str]) -> list[Any]:
        """As `gather`, for rank 0 alone. The others leave out the keys that are `alike` in all."""
        if self.size == 1:
            return [value]
        each: list[Any] = [None] * self.size
        sent = {key: local for key, local in value.items() if self.rank and key not in alike}
        dist.gather_object(to_device(sent, _HOST), None if self.rank else each)
        return [value, *each[1:]]

    @contextlib.contextmanager
    def first_only(self) -> Iterator[bool]:
        """A context in which rank 0 writes a file. The others wait for it, and fail if it does."""
        problem = None
        try:
            yield self.rank == 0
        except FileError as error:
            problem = error
        if message := self.gather(problem and str(problem))[0]:
            raise problem or FileError(message)

    def agree_on(self, value: Any) -> Any:
        """Rank 0's value."""
        return self.gather(value)[0]

    def synchronised(self, model: nn.Module) -> nn.Module:
        """The model, or else a copy with rank 0's weights and buffers."""
        if self.size == 1:
            return model
        values: dict[str, Tensor] = {**trainable(model), **dict(model.named_buffers())}
        shapes = {name: (tuple(value.shape), value.dtype) for name, value in values.items()}
        if any(other != shapes for other in self.gather(shapes)):
            raise ObjectiveError(
                "The ranks were given different models. Build the same one in each, or pass "
                "distributed=False for separate fits."
            )
        for name, local in values.items():
            sent = local.detach().to(self.device, copy=True).contiguous()
            first = self.from_first(sent).to(local.device)
            values[name] = local if torch.equal(first, local) else first
        return replicate(model, values)
