"""Generated text and its doubt, against each draw's own model run with no cache."""

import pytest
import torch
from language_models import counting, gpt, llama, t5, with_lora
from torch import nn

import priorwise as pw
from priorwise.errors import DataError, ModelError, ObjectiveError
from priorwise.models.replica import logits_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPTS = {
    "input_ids": torch.tensor([[0, 0, 5], [3, 9, 4]]),
    "attention_mask": torch.tensor([[0, 0, 1], [1, 1, 1]]),
}


def wide(model):
    return pw.Variational(model, init_sigma=0.5).posterior()


def linearised():
    model = with_lora(llama(), init_lora_weights=False).eval()
    family = pw.families.Linearised(structure="kronecker")
    return pw.laplace(model, counting(2), random="*v_proj.lora_*", family=family)


@pytest.mark.parametrize(
    "build",
    [lambda: wide(with_lora(gpt())), lambda: wide(t5()), linearised],
    ids=["lora", "sequence to sequence", "laplace"],
)
@torch.no_grad()
def test_each_answer_is_one_draws_and_its_doubt_is_the_mixtures(build):
    posterior = build()
    found = posterior.generate(PROMPTS, 4, seed=3, max_new_tokens=5, eos_token_id=11)
    models = posterior.sample_models(4, seed=3)
    assert len(found.tokens.transpose(0, 1).unique(dim=0)) > 1
    for row, (prompt, kept) in enumerate(zip(*PROMPTS.values(), strict=True)):
        for draw, mask in enumerate(found.mask[row]):
            answer = found.tokens[row, draw, mask]
            assert 11 not in answer[:-1]
            if posterior.contents.model.config.is_encoder_decoder:
                inputs = {"input_ids": prompt, "attention_mask": kept, "labels": answer}
            else:
                inputs = {"input_ids": torch.cat([prompt[kept.bool()], answer[:-1]])}
            inputs = {name: each[None] for name, each in inputs.items()}
            logits = torch.cat([logits_of(model(**inputs))[:, -len(answer) :] for model in models])
            assert torch.equal(logits[draw].argmax(-1), answer)
            each = torch.distributions.Categorical(logits=logits)
            mixed = torch.distributions.Categorical(each.probs.mean(0))
            doubt = mixed.entropy() - each.entropy().mean(0)
            torch.testing.assert_close(found.log_prob[row, draw, mask], mixed.log_prob(answer))
            torch.testing.assert_close(found.entropy[row, draw, mask], mixed.entropy())
            torch.testing.assert_close(found.model_entropy[row, draw, mask], doubt)
            torch.testing.assert_close(found.answer_model_entropy[row, draw], doubt.mean())


def test_a_seed_fixes_sampled_tokens_and_leaves_torchs_generator_alone():
    posterior = wide(gpt(pad_token_id=None).bfloat16())
    state = torch.get_rng_state()
    first, again, other = (
        posterior.generate(PROMPTS, 2, seed=seed, max_new_tokens=4, do_sample=True).tokens
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_no_word_is_taken_for_padding_where_the_model_has_none():
    found = wide(gpt(pad_token_id=None)).generate(
        PROMPTS, 2, max_new_tokens=2, suppress_tokens=[*range(1, 12)]
    )
    assert found.mask.all() and not found.tokens.any()


def test_what_cannot_be_generated_is_refused():
    posterior = wide(gpt())
    with pytest.raises(DataError, match="padding_side='left'"):
        posterior.generate({name: each.flip(1) for name, each in PROMPTS.items()})
    with pytest.raises(ObjectiveError, match="raise `samples`"):
        posterior.generate(PROMPTS, num_return_sequences=2)
    with pytest.raises(ModelError, match="cannot generate"):
        wide(nn.Linear(3, 2)).generate(PROMPTS)
