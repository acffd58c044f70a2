"""How a language model reads its labels, which is found by running it and never from its class."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.randomness import forked_rng
from priorwise._util.runtime import uncompiled
from priorwise.data.batches import Batch
from priorwise.models.precision import Precision, without_autograd
from priorwise.models.replica import replicate
from priorwise.objective.losses import Categorical, Loss, Tokens
from priorwise.objective.losses.discrete import PADDING, as_tokens

_MOST_LOGITS = 2**22  # of one draw on one batch, unless a single row has more
_TRIAL_TOKENS = 4


def language_model_in(model: nn.Module) -> Any:
    """The outermost Hugging Face model with a head over its vocabulary, or None.

    It may be `model` itself, or lie within peft's wrappers or the user's.
    """
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            with contextlib.suppress(AttributeError, NotImplementedError):
                if module.get_output_embeddings() is not None:  # type: ignore[operator]
                    return module
    return None


def decodes_labels(model: nn.Module) -> bool:
    """Whether it is a sequence-to-sequence model, which makes its decoder's inputs from labels."""
    inner = language_model_in(model)
    has_decoder = getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
    return has_decoder and _takes_labels(model)


def _takes_labels(model: nn.Module) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # TorchScript has no signature
        parameters = inspect.signature(model.forward).parameters.values()
        return any(p.name == "labels" or p.kind is p.VAR_KEYWORD for p in parameters)
    return False


def shifts_labels(model: nn.Module) -> bool | None:
    """Whether its own loss scores each output against the next label. None if it is no language
    model, or does not tell."""
    if (inner := language_model_in(model)) is None:
        return None
    if getattr(getattr(inner, "config", None), "is_encoder_decoder", False):
        return False  # it shifts its decoder's inputs instead
    tokens = torch.ones(1, _TRIAL_TOKENS, dtype=torch.long, device=next(inner.parameters()).device)
    return _skips_first_label(inner, Batch((), {"input_ids": tokens}, tokens))


def _skips_first_label(model: nn.Module, row: Batch) -> bool | None:
    """A loss that shifts is the same with only the first label as with none, whatever the weights.

    The second label must change it, or it does not read the labels at all.
    """
    device, precision, losses = row.target.device, Precision.of(model), []
    try:
        with without_autograd(device), uncompiled():
            replica = replicate(model, {}).eval()
            for kept in (slice(0), slice(0, 1), slice(1, 2)):
                labels = torch.full_like(row.target, PADDING, dtype=torch.long)
                labels[:, kept] = 0
                inputs = row.map(Tensor.clone)
                with forked_rng(0, device):
                    output = precision.call(
                        replica, inputs.args, inputs.kwargs | {"labels": labels}
                    )
                loss = output[0] if type(output) is tuple else _loss_in(output)
                losses.append(loss.nan_to_num(-1.0).item())  # a mean of nothing is NaN
    except Exception:  # the user's code need not compute any loss
        return None
    none, first, second = losses
    return None if second == none else first == none


def _loss_in(output: Any) -> Tensor:
    return output["loss"] if isinstance(output, dict) else output.loss


def with_token_labels(loss: Loss, model: nn.Module, batch: Batch, output: Any) -> Loss:
    """The loss, with `Tokens` in place of `Categorical` if this is a language model's batch."""
    labels, likelihood = batch.target, loss.likelihood
    is_plain = type(likelihood) is Categorical and likelihood.dim in (-1, 2)
    is_by_token = isinstance(output, Tensor) and output.ndim == 3
    if not (is_plain and is_by_token and output.shape[:2] == labels.shape):
        return loss
    shift = shifts_labels(model)
    if shift is None and labels.shape[1] > 1 and _takes_labels(model):
        shift = _skips_first_label(model, batch.select(slice(1))) or None
    if shift is None:
        return loss
    return as_tokens(loss, shift and not _are_shifted_already(batch))


def _are_shifted_already(batch: Batch) -> bool:
    """Whether the labels are the inputs' next tokens, as in `(tokens[:, :-1], tokens[:, 1:])`."""
    labels = batch.target
    tokens = batch.kwargs.get("input_ids", batch.args[0] if batch.args else None)
    if not isinstance(tokens, Tensor) or tokens.shape != labels.shape:
        return False
    counted = labels >= 0
    as_next = ((labels[:, :-1] == tokens[:, 1:]) & counted[:, :-1]).sum()
    return bool(as_next > ((labels == tokens) & counted).sum())


def with_few_logits(batches: Iterable[Batch], model: nn.Module, loss: Loss) -> Iterator[Batch]:
    """The batches, with a language model's cut so that their logits take a bounded memory."""
    if not isinstance(loss.likelihood, Tokens):
        return iter(batches)
    tables = (layer for layer in model.modules() if isinstance(layer, nn.Embedding))
    vocabulary = max((table.num_embeddings for table in tables), default=1)
    return itertools.chain.from_iterable(
        batch.split(max(1, _MOST_LOGITS // (vocabulary * batch.target[0].numel())))
        for batch in batches
    )
