"""A model that is loaded in 16 bits, as `from_pretrained` does with most published ones."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_pretrain as hp

from ..parts import arguments, documents, make_model, make_tokenizer, weights


@pytest.mark.parametrize("bf16", [False, True])
def test_small_updates_are_not_rounded_away_and_the_run_resumes(bf16, tmp_path):
    tokenizer = make_tokenizer("bpe")
    make_model("llama", tokenizer).bfloat16().save_pretrained(tmp_path / "start")
    for steps in (1, 2):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "start")
        model.model.embed_tokens.requires_grad_(False)
        before = weights(model.lm_head)
        assert before.dtype == torch.bfloat16
        args = arguments(tmp_path / "run", max_steps=steps, save_steps=1, learning_rate=1e-5, bf16=bf16)
        trainer = hp.PretrainTrainer(model, args, hp.DataCollatorForCausalLM(tokenizer, 32), documents(8))
        trainer.train(resume_from_checkpoint=steps > 1)
        assert (weights(model.lm_head) != before).float().mean() > 0.9
