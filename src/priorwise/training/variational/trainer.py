"""The Hugging Face Trainer, for a `Variational`. It needs priorwise's `transformers` extra."""

import copy
import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import Trainer, TrainingArguments
from transformers.utils import find_labels

from priorwise._util.randomness import HOST_GENERATORS, GeneratorSet
from priorwise.errors import DataError, ModelError, ObjectiveError
from priorwise.models.language import shifts_labels
from priorwise.objective.losses.discrete import PADDING
from priorwise.training.variational.module import Variational
from priorwise.training.variational.parameters import is_attached

POSTERIOR_FILE = "posterior.safetensors"
_COUNTED_ROWS, _COUNTING_BATCH = 4_096, 16
_ASKED_OF_THE_MODEL = (
    "config",
    "main_input_name",
    "get_input_embeddings",
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
)


class VariationalTrainer(Trainer):
    """A Trainer that adds the penalty to the model's own loss, and evaluates at the mean weights.

    A step descends the mean loss of all its targets, such as tokens, plus the penalty over the
    number of targets in the data. So it does not depend on how a batch is split. The scales get
    their own learning rates, as does an adapter's A, and its B unless `learning_rate` is set. The
    loss that it logs leaves the penalty out.
    """

    _signature_columns: Any

    def __init__(
        self, model: Variational, args: TrainingArguments | None = None, *rest: Any, **kwargs: Any
    ) -> None:
        if not isinstance(model, Variational):
            raise ModelError("Wrap the model first: VariationalTrainer(pw.Variational(model), ...)")
        self.variational = model
        for name in _ASKED_OF_THE_MODEL:
            if hasattr(model.model, name):
                setattr(model, name, getattr(model.model, name))
        args = _on_one_gpu(args or TrainingArguments("tmp_trainer"))
        super().__init__(model, args, *rest, **kwargs)
        inner: Any = model.model
        inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
        self._targets_per_batch: Tensor | None = None  # the mean over the present step's batches
        self._skips_first = bool(shifts_labels(model.model))
        if self.label_smoother is not None and self._skips_first:
            raise ObjectiveError(
                "The Trainer would smooth a wrapped language model's labels without shifting "
                "them. Set label_smoothing_factor=0, or pass a compute_loss_func."
            )
        # The Trainer learned these from the wrapper's signature, which says nothing.
        self.label_names = self.args.label_names or find_labels(type(inner))
        # Some models ignore `num_items_in_batch`, so `compute_loss` weights their mean instead.
        self.model_accepts_loss_kwargs = False
        columns = inspect.signature(inner.forward).parameters
        self._signature_columns = [*columns, "label", "label_ids", *self.label_names]

    def _rows(self) -> int:
        dataset: Any = self.train_dataset
        if not (self.variational.rows or hasattr(dataset, "__len__")):
            raise DataError(
                "The data have no length, which sets the penalty's weight. "
                "Give it: pw.Variational(model, rows=...)."
            )
        return self.variational.rows or len(dataset)

    def _count_targets(self, batch: Mapping[str, Any]) -> Tensor:
        """How many terms the model's loss is the mean of. Without labels, one for each row."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor):
            return torch.tensor(len(next(iter(batch.values()))))
        is_shifted_later = self._skips_first and "shift_labels" not in batch
        return ((labels[..., 1:] if is_shifted_later else labels) != PADDING).sum()

    @functools.cached_property
    def _targets_in_data(self) -> float:
        """Their number after collation: exact for small data, and otherwise from a fixed sample."""
        dataset: Any = self.train_dataset
        generators = GeneratorSet.with_torch(HOST_GENERATORS, torch.device("cpu"))
        total, rows = self._rows(), 0
        with generators.kept():
            generators.seed(0)
            if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
                examples: Any = itertools.islice(dataset, _COUNTED_ROWS)
            else:
                chosen = torch.randperm(len(dataset), device="cpu")[:_COUNTED_ROWS].tolist()
                examples = map(dataset.__getitem__, chosen)
            examples, targets = map(self._used_columns, examples), 0
            while part := [*itertools.islice(examples, _COUNTING_BATCH)]:
                targets += int(self._count_targets(self.data_collator(part)))
                rows += len(part)
        if not targets:
            raise DataError("Every label is padding, so there is nothing to learn. Check them.")
        return total * targets / rows

    def _used_columns(self, example: Any) -> Any:
        if not (self.args.remove_unused_columns and isinstance(example, Mapping)):
            return example
        return {name: value for name, value in example.items() if name in self._signature_columns}

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        batches = [*itertools.islice(epoch_iterator, num_batches)]
        if not batches:
            return batches, None
        targets = torch.stack([self._count_targets(batch).to(device) for batch in batches]).sum()
        processes = self.args.world_size if self.args.average_tokens_across_devices else 1
        if processes > 1:
            targets = self.accelerator.gather(targets).sum()
        self._targets_per_batch = targets.clamp(min=1) / (processes * len(batches))
        return batches, None if self.compute_loss_func is None else targets

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        targets = self._count_targets(inputs)
        loss, outputs = super().compute_loss(model, inputs, True, *args, **kwargs)
        if model.training:
            share = 1 / self._targets_in_data
            if self.compute_loss_func is not None:  # the Trainer leaves this division to it
                share /= self.current_gradient_accumulation_steps
            elif self._targets_per_batch is not None:
                targets = targets.to(loss.device)
                loss = loss.where(targets > 0, 0.0) * (targets / self._targets_per_batch)
            penalty = share * self.variational.penalty()
            loss = loss + (penalty - penalty.detach())
        return (loss, outputs) if return_outputs else loss

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.variational.mean_weights():
            return super().prediction_step(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        given = self.optimizer is not None
        optimizer = super().create_optimizer(*args, **kwargs)
        if not given and "betas" in optimizer.defaults:  # the scales' rates are for Adam's kin
            _, *own = self.variational.parameter_groups(self._steps())
            if self.args.learning_rate != TrainingArguments.learning_rate:  # as with `fit`'s `lr`
                own = [group for group in own if group.get("adapter") != "B"]
            taken = {parameter for group in own for parameter in group["params"]}
            for group in optimizer.param_groups:
                group["params"] = [each for each in group["params"] if each not in taken]
            for group in own:
                optimizer.add_param_group(group)
        return optimizer

    def _steps(self) -> int:
        args = self.args
        if args.max_steps > 0:
            return args.max_steps
        rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        return math.ceil(args.num_train_epochs * self._rows() / rows)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes the mean model or adapter as its `save_pretrained` does, with the posterior.

        A checkpoint instead holds the state from which training resumes.
        """
        is_checkpoint = _internal_call and output_dir is not None
        if is_checkpoint or not hasattr(self.variational.model, "save_pretrained"):
            super().save_model(output_dir, _internal_call)
            return
        posterior = self.variational.posterior()  # on every rank, since FSDP gathers it
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir or "")
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            for each in (posterior.mean_model(), tokenizer):
                if each is not None:
                    each.save_pretrained(folder)  # type: ignore[operator]
            posterior.save(folder / POSTERIOR_FILE)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _frozen_names(self) -> set[str]:
        named = self.variational.named_parameters(remove_duplicate=False)
        return {name for name, p in named if not (p.requires_grad or is_attached(name))}

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Leaves out frozen weights. Safetensors refuses tensors that share memory, as tied do."""
        frozen, seen = self._frozen_names(), set()
        state = dict(state_dict or self.variational.state_dict())
        state = {name: tensor for name, tensor in state.items() if name not in frozen}
        for name, tensor in state.items():
            place = tensor.untyped_storage().data_ptr()
            state[name] = (tensor.clone() if place in seen else tensor).contiguous()
            seen.add(place)
        super()._save(output_dir, state)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        wrong = {*load_result.missing_keys, *load_result.unexpected_keys} - self._frozen_names()
        if wrong:
            raise ModelError(
                f"The checkpoint and the model differ in {min(wrong)!r}. Resume with a "
                "Variational that has the same model and arguments."
            )


def _on_one_gpu(args: TrainingArguments) -> TrainingArguments:
    """Arguments for the same steps without `nn.DataParallel`, which would lose the draws."""
    if args.n_gpu <= 1:
        return args
    warnings.warn(
        f"VariationalTrainer uses one of the {args.n_gpu} GPUs, and accumulates as many batches "
        "as they would have shared. Launch with torchrun to use them all.",
        stacklevel=3,
    )
    args = copy.copy(args)
    args.gradient_accumulation_steps *= args.n_gpu
    args._n_gpu = 1  # as the Trainer does for a model that spans the GPUs
    return args
