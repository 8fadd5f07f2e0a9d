import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import default_data_collator

import hf_pretrain as hp
from hf_pretrain.training.checks.unused_parameters import has_unused_parameters

from ...parts import ENGLISH, make_model, make_tokenizer, same_batches

COLLATORS = {
    "bart": hp.DataCollatorForBartDenoising,
    "t5": hp.DataCollatorForSpanCorruption,
    "bert": hp.DataCollatorForWholeWordMLM,
}


def parts(kind, **changes):
    tokenizer = make_tokenizer("wordpiece")
    if kind == "pinyin":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        return hp.PinyinInputModel.from_tokenizer(tokenizer, **sizes), hp.DataCollatorForPinyin(tokenizer)
    collator = COLLATORS.get(kind, hp.DataCollatorForCausalLM)(tokenizer, 64)
    return make_model(kind, tokenizer, dropout=0.1, **changes), collator


@pytest.mark.parametrize("kind", ["bart", "t5", "bert", "llama", "gpt2", "pinyin"])
def test_the_recipes_models_use_every_parameter_and_are_left_as_they_were(kind):
    model, collator = parts(kind)
    model.eval()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert not has_unused_parameters(model, collator)
    assert torch.equal(torch.get_rng_state(), random_state) and same_batches(model.state_dict(), state)
    assert not any(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_collators_noise_does_not_move():
    (model, collator), (_, twin) = parts("bert"), parts("bert")
    has_unused_parameters(model, collator)
    assert same_batches(collator(ENGLISH), twin(ENGLISH))


def test_a_spare_layer_counts_unless_it_is_frozen():
    model, collator = parts("bert")
    model.spare = torch.nn.Linear(2, 2)
    assert has_unused_parameters(model, collator)
    model.spare.requires_grad_(False)
    assert not has_unused_parameters(model, collator)


def test_checkpointing_and_lora_leave_nothing_unused():
    model, collator = parts("llama")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert not has_unused_parameters(model, collator) and model.is_gradient_checkpointing
    assert not has_unused_parameters(get_peft_model(model, LoraConfig(target_modules=["q_proj"])), collator)


def test_what_one_pass_cannot_rule_out_counts():
    assert has_unused_parameters(*parts("bart", decoder_layerdrop=1e-9))
    model, collator = parts("llama")
    assert has_unused_parameters(model, default_data_collator)
    assert has_unused_parameters(*parts("gpt2", max_position_embeddings=2))  # The pass fails.
    model.experts = torch.nn.ModuleList([model.model.layers[0].mlp])  # The pass does reach its parameters.
    assert has_unused_parameters(model, collator)


def test_a_users_own_layer_may_branch():
    class Norm(torch.nn.LayerNorm):
        pass

    model, collator = parts("llama")
    model.model.norm = Norm(16)
    assert has_unused_parameters(model, collator)
