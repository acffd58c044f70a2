"""The Hugging Face Trainer, for a `Variational`. It needs priorwise's `transformers` extra."""

import inspect
import math
from typing import Any

from torch import Tensor
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import find_labels

from priorwise.errors import DataError, ModelError, ObjectiveError
from priorwise.training.variational.module import Variational

_IGNORED_LABEL = -100
_ASKED_OF_THE_MODEL = (
    "config",
    "main_input_name",
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
)


class VariationalTrainer(Trainer):
    """Adds the penalty to the model's own loss, gives the scales their own learning rates, and
    evaluates at the mean weights. The loss that it logs leaves the penalty out."""

    _signature_columns: Any

    def __init__(self, model: Variational, *args: Any, **kwargs: Any) -> None:
        if not isinstance(model, Variational):
            raise ModelError("Wrap the model first: VariationalTrainer(pw.Variational(model), ...)")
        self.variational = model
        for name in _ASKED_OF_THE_MODEL:
            if hasattr(model.model, name):
                setattr(model, name, getattr(model.model, name))
        super().__init__(model, *args, **kwargs)
        inner: Any = model.model
        inner = inner.get_base_model() if hasattr(inner, "peft_config") else inner
        # A causal language model predicts every token but the first.
        self._skips_first = type(inner).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        if self.label_smoother is not None and self._skips_first:
            raise ObjectiveError(
                "The Trainer would smooth a wrapped language model's labels without shifting "
                "them. Set label_smoothing_factor=0, or pass a compute_loss_func."
            )
        # The Trainer learned these from the wrapper's signature, which says nothing.
        self.label_names = self.args.label_names or find_labels(type(inner))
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

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        labels = inputs.get("labels")
        loss, outputs = super().compute_loss(model, inputs, True, *args, **kwargs)
        if model.training:
            share: Tensor | float = 1 / self._rows()
            if isinstance(labels, Tensor):  # the loss is a mean over targets, such as tokens
                counted = (labels[..., 1:] if self._skips_first else labels) != _IGNORED_LABEL
                share = share * len(labels) / counted.sum().clamp(min=1)
            if self.compute_loss_func is not None:  # the Trainer leaves this division to it
                share = share / self.current_gradient_accumulation_steps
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
            means, *scales = self.variational.parameter_groups(self._steps())
            kept = set(means["params"])
            for group in optimizer.param_groups:
                group["params"] = [parameter for parameter in group["params"] if parameter in kept]
            for group in scales:
                optimizer.add_param_group(group)
        return optimizer

    def _steps(self) -> int:
        args = self.args
        if args.max_steps > 0:
            return args.max_steps
        rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        return math.ceil(args.num_train_epochs * self._rows() / rows)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Safetensors refuses tensors that share memory, as tied weights do."""
        state, seen = dict(state_dict or self.variational.state_dict()), set()
        for name, tensor in state.items():
            place = tensor.untyped_storage().data_ptr()
            state[name] = (tensor.clone() if place in seen else tensor).contiguous()
            seen.add(place)
        super()._save(output_dir, state)
