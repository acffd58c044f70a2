"""The surroundings of one call of `fit` or `sweep`: its seed, processes, checkpoint and data."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from priorwise._util.randomness import forked_rng
from priorwise.data.batches import check_columns, column_names
from priorwise.data.sources import DataSource, as_source
from priorwise.engine.checkpoints import CheckpointFile
from priorwise.engine.distributed.data import sharded
from priorwise.engine.distributed.processes import Processes
from priorwise.engine.options import Options
from priorwise.models.inspection.info import ModelInfo, inspect_model
from priorwise.models.precision import at_least_float32, no_autocast
from priorwise.models.replica import trainable


class Data(NamedTuple):
    """The rows to train on, those to validate on if any, and a data frame's column names."""

    training: DataSource
    validation: DataSource | None = None
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Run:
    """One call of `fit` or `sweep`, with what all its processes have agreed on.

    `model` is the user's, or under torchrun a copy with the first rank's weights.
    """

    model: nn.Module
    options: Options
    seed: int
    processes: Processes
    checkpoint: CheckpointFile | None
    shows_progress: bool

    @classmethod
    def begin(cls, model: nn.Module, options: Options, default_mode: str = "ddp") -> Self:
        """Joins the other processes, if there are any, and settles the seed."""
        processes = Processes.join(options.distributed, _like(model).device, default_mode)
        checkpoint = None
        if options.checkpoint is not None:
            checkpoint = CheckpointFile(options.checkpoint, options.resume)
        seed = options.seed
        if seed is None:
            header = checkpoint.header() if checkpoint else None
            seed = processes.agree_on(header["seed"] if header else int(torch.randint(2**31, ())))
        with torch.inference_mode(False):
            model = processes.synchronised(model)
        shows_progress = options.progress and processes.rank == 0
        return cls(model, options, seed, processes, checkpoint, shows_progress)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Seeds torch, and ignores the caller's grad mode and autocast. All return afterwards."""
        device = _like(self.model).device
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            no_autocast(device),
            forked_rng(self.seed, device),
        ):
            yield

    def read(self, data: Any) -> Data:
        """The user's data and validation data as sources of this process's batches."""
        options, like, columns = self.options, _like(self.model), column_names(data)
        training = as_source(data, like, "the data", weight=options.sample_weight)
        training = sharded(training, self.processes)
        if options.validation is None:
            return Data(training, None, columns)
        check_columns(options.validation, columns)
        validation = as_source(options.validation, like, "the validation data")
        return Data(training, sharded(validation, self.processes), columns)

    def inspect(self, data: Data) -> ModelInfo:
        """What the model is, from its layers and from a pass on one batch."""
        options = self.options
        return inspect_model(
            self.model,
            data.training,
            batch_size=options.batch_size,
            pretrained=options.pretrained,
            random=options.random,
        )


def _like(model: nn.Module) -> Tensor:
    """An empty tensor with the dtype and device that training will use."""
    return at_least_float32(next(iter(trainable(model).values())).detach().new_empty(0))
