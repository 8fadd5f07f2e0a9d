"""Full training, LoRA and new tokens, over a sample of transformers' architectures."""

import re

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from .contract import MODES, check, publish, train, with_own_head
from .tiny import LOADERS, SIZE, logits

SAMPLE = {
    "causal": (
        "llama qwen2 qwen3 gpt2 gpt_neox falcon phi gemma2 gemma4_text cohere2 opt bloom "  # Dense.
        "mixtral qwen3_moe deepseek_v3 gpt_oss phimoe llama4_text "  # Experts.
        "mamba mamba2 falcon_h1 jamba qwen3_next rwkv"  # State-space, recurrent and hybrid.
    ),
    "multimodal": "gemma3 llava mistral3 qwen2_vl qwen3_5",
    "encoder": "bert roberta modernbert deberta-v2 albert electra",
    "seq2seq": "t5 bart marian t5gemma switch_transformers",
}


@pytest.mark.parametrize(("family", "kind"), [(family, kind) for family in SAMPLE for kind in SAMPLE[family].split()])
def test_the_final_model_is_whole_and_gives_the_trained_models_outputs(family, kind, text, tmp_path):
    start = publish(tmp_path / "start", family, kind)
    assert {mode: check(family, start, text, tmp_path / mode, mode) for mode in MODES} == dict.fromkeys(MODES)


@pytest.mark.parametrize(
    ("family", "kind", "as_family", "reason"),
    [
        ("encoder", "bert", "causal", "lets a token see later ones.*is_decoder=true"),
        ("causal", "cpmant", "causal", "lets a token see later ones"),
        ("causal", "llama", "encoder", "Cannot load.*AutoModelForMaskedLM"),
        ("causal", "flint", "causal", "fails on its first batch"),  # So few layers have no router to balance.
    ],
)
def test_what_cannot_train_is_refused_before_step_1(family, kind, as_family, reason, text, tmp_path):

    start = publish(tmp_path / "start", family, kind)
    assert re.search(reason, check(as_family, start, text, tmp_path / "out", "full"))


def test_a_bert_that_is_made_a_decoder_trains(text, tmp_path):
    start = publish(tmp_path / "start", "encoder", "bert")
    assert train("causal", start, text, tmp_path / "out", "--config_overrides is_decoder=true")[0] == 0
    rows = torch.tensor([[1, 40, 41, 42], [1, 40, 90, 91]])
    one, other = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(rows).logits[:, :2]
    torch.testing.assert_close(one, other)
    assert 'There is no "before"' in (tmp_path / "out/README.md").read_text()  # It would have seen the answers.


@pytest.mark.parametrize(
    ("family", "kind", "lacking"),
    [("causal", "llama", "lm_head."), ("encoder", "bert", "cls."), ("causal", "qwen3", "q_norm")],
)
@pytest.mark.parametrize("more", ["", "--extend_vocab 5", "--bf16"])
def test_fresh_weights_train_under_lora_and_are_saved(family, kind, lacking, more, text, tmp_path, capsys):
    from peft import PeftModel

    start, whole, cut = publish(tmp_path / "start", family, kind), tmp_path / "whole", tmp_path / "cut"
    stored = load_file(start / "model.safetensors")
    fresh = [name for name in stored if lacking in name]
    save_file({name: stored[name] for name in stored.keys() - fresh}, start / "model.safetensors")
    more += " --use_peft --save_steps 1"
    status, trained = train(family, start, text, whole, more)
    assert status == 0 and "They start fresh" in capsys.readouterr().out
    assert 'There is no "before"' in (whole / "README.md").read_text()
    assert [train(family, start, text, cut, more + extra)[0] for extra in (" --max_runtime 0.01", "")] == [75, 0]
    assert (cut / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()

    first, last = (load_file(whole / f"checkpoint-{step}/adapter_model.safetensors") for step in (1, 2))
    learnt = [name for name in last if "lora_" not in name and "trainable_tokens" not in name]
    assert len(learnt) >= len(fresh) and not any(torch.equal(first[name], last[name]) for name in learnt)
    final, size = LOADERS[family].from_pretrained(whole), trained.shape[-1]
    torch.testing.assert_close(logits(final, size - 1), trained, atol=0.02 if "bf16" in more else 1e-4, rtol=0)
    if size == SIZE:
        by_peft = PeftModel.from_pretrained(LOADERS[family].from_pretrained(start), whole / "adapter")
        torch.testing.assert_close(logits(by_peft, size - 1), logits(final, size - 1), atol=1e-4, rtol=0)


def test_lora_leaves_a_vision_tower_alone_and_adapts_experts(text, tmp_path):
    for family, kind, changes, stays in (
        ("multimodal", "llava", "q_proj", "vision"),
        ("causal", "qwen3_moe", "experts", "norm"),
    ):
        start, out = publish(tmp_path / kind, family, kind), tmp_path / f"{kind}-out"
        assert train(family, start, text, out, "--use_peft")[0] == 0
        before, after = (load_file(folder / "model.safetensors") for folder in (start, out))
        changed = " ".join(name for name in before if not torch.equal(before[name], after[name]))
        assert changes in changed and stays not in changed
        assert not any(stays in name for name in load_file(out / "adapter/adapter_model.safetensors"))


@pytest.mark.parametrize(("family", "kind"), [("causal", "llama"), ("seq2seq", "t5")])
def test_a_head_that_only_the_config_calls_tied_stays_its_own(family, kind, text, tmp_path):
    """As Flan-T5's is."""
    start = with_own_head(publish(tmp_path / "start", family, kind, tie_word_embeddings=True))
    assert {mode: check(family, start, text, tmp_path / mode, mode) for mode in MODES} == dict.fromkeys(MODES)
