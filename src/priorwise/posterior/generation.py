"""Text from draws of a language model's weights, and the draws' doubt about it.

Each draw writes one answer through the model's own `generate`, so its weights stay fixed and the KV
cache holds. Then every draw reads every answer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pad_sequence

from priorwise._util.randomness import derive_seed, forked_rng
from priorwise._util.runtime import uncompiled
from priorwise.data.batches import Batch
from priorwise.errors import DataError, ModelError, ObjectiveError
from priorwise.models.language import language_model_in
from priorwise.models.linearised import call_with, plain_kernels
from priorwise.models.precision import Precision, without_autograd
from priorwise.models.replica import replicate
from priorwise.posterior.linearised import centres_of
from priorwise.posterior.outputs import SampledModel
from priorwise.posterior.prediction.averages import RunningLogMean, RunningMean

_MOST_LOGITS = 2**24  # of one pass, unless a single answer has more


@dataclass(frozen=True)
class Generation:
    """One answer from each draw of the weights for each prompt, and the doubt about it in nats.

    The tensors are (prompt, draw, token). After an answer's end, `tokens` has padding, and the
    others have 0. Probabilities are the model's own, before any temperature or filter.

    Attributes:
        tokens: the new tokens, without the prompt.
        mask: which of them belong to the answer, its end token included.
        log_prob: each token's log-probability, averaged over the draws before the logarithm.
        entropy: all the uncertainty about which token comes at each place.
        model_entropy: the part of it that is due to the weights: the draws' disagreement.
    """

    tokens: Tensor
    mask: Tensor
    log_prob: Tensor
    entropy: Tensor
    model_entropy: Tensor

    @property
    def answer_entropy(self) -> Tensor:
        """The mean `entropy` of each answer's tokens, as (prompt, draw)."""
        return self.entropy.sum(-1) / self.mask.sum(-1)

    @property
    def answer_model_entropy(self) -> Tensor:
        """The mean `model_entropy` of each answer's tokens, as (prompt, draw)."""
        return self.model_entropy.sum(-1) / self.mask.sum(-1)

    def texts(self, tokenizer: Any) -> list[list[str]]:
        """Each prompt's answers, decoded without special tokens."""
        return [
            [
                tokenizer.decode(answer[kept], skip_special_tokens=True)
                for answer, kept in zip(answers, masks, strict=True)
            ]
            for answers, masks in zip(self.tokens, self.mask, strict=True)
        ]


def generate(model: SampledModel, prompts: Batch, options: Mapping[str, Any]) -> Generation:
    """The answers of the model's draws. `options` are those of Hugging Face's `generate`."""
    inner = language_model_in(model.posterior.model)
    if not (hasattr(model.posterior.model, "generate") and hasattr(inner, "generate")):
        raise ModelError(
            "The model cannot generate text. That takes a causal or sequence-to-sequence model "
            "from Transformers, with or without peft. For any other, use `predict`."
        )
    if options.get("num_return_sequences", 1) != 1:
        raise ObjectiveError("Each draw writes one answer. For more, raise `samples`.")
    has_decoder = inner.config.is_encoder_decoder
    inputs = _checked_inputs(prompts, inner.main_input_name, has_decoder)
    ends, padding = _special_tokens(inner, options)
    usual = {"pad_token_id": padding, "num_return_sequences": 1, "return_dict_in_generate": False}
    greedy = {} if "generation_config" in options else {"do_sample": False}
    with without_autograd(model.sampler.device):
        written = [each.T for each in _write(model, inputs | greedy | dict(options) | usual)]
        sequences = pad_sequence(written, padding_value=padding or 0).permute(2, 1, 0)
        start = 1 if has_decoder else inputs["input_ids"].shape[1]
        tokens = sequences[..., start:].contiguous()
        lengths = tokens.new_tensor([len(each) - start for each in written])
        mask = torch.arange(tokens.shape[-1], device=tokens.device) < lengths[:, None]
        mask = mask & _before_the_end(tokens, ends, padding)
        doubts = torch.zeros(3, *tokens.shape, device=tokens.device)
        for row in range(prompts.rows):
            own = {name: each[row] for name, each in inputs.items()}
            length = int(mask[row].sum(-1).max())
            kept = sequences[row, :, : start + length]
            answers, inverse = kept.unique(dim=0, return_inverse=True)
            batch = _continued(own, answers, start, has_decoder)
            size = _MOST_LOGITS // (answers.shape[1] * inner.config.get_text_config().vocab_size)
            found = [_doubts(model, part) for part in batch.split(max(1, size))]
            doubts[:, row, :, :length] = torch.cat(found, 1)[:, inverse]
    return Generation(tokens, mask, *doubts.where(mask, 0.0))


def _checked_inputs(prompts: Batch, main_name: str, has_decoder: bool) -> dict[str, Tensor]:
    """The prompts by keyword, without labels."""
    inputs = dict(zip([main_name], prompts.args, strict=False)) | prompts.kwargs
    inputs.pop("labels", None)
    if len(prompts.args) > 1 or main_name not in inputs or inputs[main_name].ndim < 2:
        raise DataError(
            f"Give the prompts as a dict with {main_name!r}, a row for each, as "
            "tokenizer(texts, padding=True, return_tensors='pt') makes it."
        )
    if has_decoder:  # a collator's decoder inputs would give the answer away
        return {name: each for name, each in inputs.items() if not name.startswith("decoder_")}
    mask = inputs.setdefault("attention_mask", torch.ones_like(inputs[main_name]))
    if not mask[:, -1].all():
        raise DataError(
            "The prompts are padded on the right, so an answer would continue the padding. "
            "Tokenize them with padding_side='left'."
        )
    return inputs


def _special_tokens(inner: Any, options: Mapping[str, Any]) -> tuple[list[int], int | None]:
    """The tokens that end an answer, and the one that fills the places after it."""

    def setting(name: str) -> list[int]:
        configs = options.get("generation_config"), inner.generation_config
        values = (getattr(config, name, None) for config in configs)
        value = options.get(name, next((each for each in values if each is not None), None))
        return [] if value is None else torch.as_tensor(value).flatten().tolist()

    ends = setting("eos_token_id")
    return ends, [*setting("pad_token_id"), *ends, None][0]


def _before_the_end(tokens: Tensor, ends: list[int], padding: int | None) -> Tensor:
    """Which tokens were written. An answer that another rule stopped ends in padding alone."""
    is_end = torch.isin(tokens, tokens.new_tensor(ends))
    mask = is_end.cumsum(-1) == is_end.long()
    if padding is not None and padding not in ends:
        mask &= (tokens != padding).flip(-1).cumsum(-1).flip(-1) > 0
    mask[..., 0] = True
    return mask


class _Writer(nn.Module):
    """A module whose call is a model's `generate`, so that it can run at other weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = replicate(model, {})

    def forward(self, **options: Any) -> Tensor:
        return Precision.of(self.model).call(self.model.generate, (), options)

    def write(self, weights: Mapping[str, Tensor], options: Mapping[str, Any]) -> Tensor:
        return call_with(self, {f"model.{n}": w for n, w in weights.items()}, **options)


def _write(model: SampledModel, options: Mapping[str, Any]) -> Iterator[Tensor]:
    """Each draw's sequences, as (prompt, token)."""
    posterior, sampler = model.posterior, model.sampler
    writer = _Writer(posterior.model)
    centres = centres_of(posterior) if posterior.is_linearised and sampler.weights else []
    if centres:
        language_model_in(writer.model).register_forward_hook(_add_tangent)
    own = dict(writer.model.named_parameters()) | dict(writer.model.named_buffers())
    for index, (draw, centre) in enumerate(zip(sampler, cycle(centres or [None]))):
        with forked_rng(derive_seed(sampler.seed, index), sampler.device):
            if centre is None:
                sequences = writer.write(draw, options)
            else:
                # Forward mode carries the tangents of earlier tokens in the KV cache.
                with uncompiled(), plain_kernels(), forward_ad.dual_level():
                    weights = {n: w.to(own[n]) for n, w in centre.weights.items()}
                    for name, step in centre.steps(draw).items():
                        weights[name] = forward_ad.make_dual(weights[name], step.to(own[name]))
                    sequences = writer.write(weights, options)
        yield sequences


def _add_tangent(model: nn.Module, args: tuple, output: Any) -> None:
    """Turns logits that carry a derivative into those of the linearised network."""
    logits, change = forward_ad.unpack_dual(output.logits)
    output.logits = logits if change is None else logits + change


def _continued(
    prompt: Mapping[str, Tensor], sequences: Tensor, start: int, has_decoder: bool
) -> Batch:
    """The batch whose last outputs predict one prompt's answers, which are its target."""
    answers = sequences[:, start:]
    inputs = {name: each.expand(len(answers), *each.shape) for name, each in prompt.items()}
    if has_decoder:
        return Batch((), inputs | {"decoder_input_ids": sequences[:, :-1]}, answers)
    # Without its padding, a prompt has the positions that `generate` gave it.
    is_text = prompt["attention_mask"].bool()
    kept = torch.cat([is_text, is_text.new_ones(answers.shape[1] - 1)])
    places = torch.arange(len(kept), device=kept.device).clamp(max=start - 1)[kept]
    inputs = {
        name: each[:, places] if each.shape[1:] == is_text.shape else each
        for name, each in inputs.items()
        if name != "position_ids"
    }
    return Batch((), inputs | {"input_ids": sequences[:, :-1][:, kept]}, answers)


def _doubts(model: SampledModel, batch: Batch) -> Tensor:
    """The targets' log-probability, entropy and model entropy, stacked. It holds few draws."""
    answers, mixture, noise = batch.target, RunningLogMean(), RunningMean()

    def log_probs(output: Tensor, _: Any) -> Tensor:
        return output[:, -answers.shape[1] :].log_softmax(-1)

    for chunk in model.stream(batch, log_probs):
        mixture.add(chunk)
        noise.add(torch.special.entr(chunk.exp()).sum(-1))
    mixed = mixture.result()
    entropy = torch.special.entr(mixed.exp()).sum(-1)
    chosen = mixed.gather(-1, answers[..., None])[..., 0]
    return torch.stack([chosen, entropy, (entropy - noise.result()).clamp(min=0)])
