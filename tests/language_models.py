"""Tiny language models with random weights, and data that they can learn."""

import peft
import torch
import transformers as hf

VOCABULARY, LENGTH = 12, 8
_SPECIAL = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def gpt(**changes):
    torch.manual_seed(0)
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "n_positions": 16}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**_SPECIAL | _LAYERS | still | changes))


def llama():
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_SPECIAL | _LAYERS, intermediate_size=16))


def bert():
    torch.manual_seed(0)
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return hf.BertForMaskedLM(hf.BertConfig(**_SPECIAL | _LAYERS | still, intermediate_size=16))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(**_SPECIAL | sizes, decoder_start_token_id=0, dropout_rate=0)
    return hf.T5ForConditionalGeneration(config)


def bart():
    torch.manual_seed(0)
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in each.items()}
    special = _SPECIAL | {"decoder_start_token_id": 0, "forced_eos_token_id": None}
    config = hf.BartConfig(**special | sizes, d_model=16, max_position_embeddings=16, dropout=0)
    return hf.BartForConditionalGeneration(config)


def with_lora(model, task="CAUSAL_LM", **options):
    config = peft.LoraConfig(task_type=task, r=2, target_modules="all-linear", **options)
    return peft.get_peft_model(model, config).train()


def counting(rows, seed=0):
    """Rows of unequal lengths, in which each token is the last plus one."""
    generator = torch.Generator().manual_seed(seed)
    first = torch.randint(VOCABULARY, (rows, 1), generator=generator)
    tokens = (first + torch.arange(LENGTH)) % VOCABULARY
    mask = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (rows, 1), generator=generator)
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def as_rows(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
