"""Runs that start from an adapter that peft has written."""

import json
import re

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from hf_pretrain.cli import main

from .contract import publish, train
from .tiny import SIZE, byte_tokenizer, logits

LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
WHOLE = {"modules_to_save": ["embed_tokens", "lm_head"]}
CASES = {
    "plain": {},
    "bin": {},
    "dora": {"use_dora": True},
    "more_tokens": WHOLE,
    "tied_more_tokens": WHOLE,
    "fewer_rows": WHOLE,
    "rows_more_tokens": {"trainable_token_indices": [SIZE, SIZE + 1]},
    "tied_embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "ia3": {},
}


@pytest.mark.parametrize("case", CASES)
def test_the_run_and_an_export_start_from_the_adapted_model(case, text, tmp_path):
    changes = {"tie_word_embeddings": "tied" in case, "vocab_size": SIZE + 9 * (case == "fewer_rows")}
    model, tokenizer = (
        tf.AutoModelForCausalLM.from_pretrained(publish(tmp_path / "base", "causal", "llama", **changes)),
        byte_tokenizer(),
    )
    if "more_tokens" in case:
        tokenizer.add_tokens(["渡船", "码头"])
        tokenizer.save_pretrained(tmp_path / "adapter")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    settings = peft.IA3Config(init_ia3_weights=False) if case == "ia3" else peft.LoraConfig(**LORA | CASES[case])
    model = peft.get_peft_model(model, settings)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path / "adapter", safe_serialization=case != "bin")

    assert train("causal", tmp_path / "adapter", text, tmp_path / "out", "--learning_rate 0")[0] == 0
    main(["export", str(tmp_path / "adapter"), "--output", str(tmp_path / "exported")])
    for name in ("out", "exported"):
        final, report = tf.AutoModelForCausalLM.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values()) and len(tf.AutoTokenizer.from_pretrained(tmp_path / name)) == len(tokenizer)
        torch.testing.assert_close(
            logits(final, len(tokenizer) - 1), logits(model, len(tokenizer) - 1), atol=1e-4, rtol=0
        )


def test_lora_on_an_adapter_keeps_its_classifier(llama, text, tmp_path):
    model = tf.AutoModelForSequenceClassification.from_pretrained(llama)
    peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **LORA)).save_pretrained(tmp_path / "adapter")
    status, trained = train("causal", tmp_path / "adapter", text, out := tmp_path / "out", "--use_peft")
    main(["export", str(out / "checkpoint-2"), "--output", str(tmp_path / "exported")])
    for folder in (out, tmp_path / "exported"):
        assert status == 0 and torch.equal(load_file(folder / "model.safetensors")["score.weight"], model.score.weight)
        torch.testing.assert_close(logits(tf.AutoModelForCausalLM.from_pretrained(folder), SIZE - 1), trained)


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), {}, "learnt prompt"),
        (peft.LoraConfig(**LORA), {"r": 8}, "does not fit LlamaForCausalLM"),
        (peft.LoraConfig(**LORA), {"target_modules": ["q_proj", "v_proj", "k_proj"]}, "no weights for .*k_proj"),
        (peft.LoraConfig(**LORA), {"base_model_name_or_path": None}, "names no base model"),
        (peft.LoraConfig(**LORA), {"base_model_name_or_path": "/gone/base"}, "adapter.*/gone/base"),
    ],
)
def test_one_that_cannot_be_merged_gets_the_true_reason(settings, change, message, llama, text, tmp_path, capsys):

    peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(llama), settings).save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert train("causal", path.parent, text, tmp_path / "out")[0] == 2
    assert re.search(f"error: .*{message}", capsys.readouterr().err)


@pytest.mark.parametrize("first", ["", "--load_in_4bit"])
def test_lora_in_16_bits_on_an_adapter_of_ours(first, llama, text, tmp_path):
    assert train("causal", llama, text, one := tmp_path / "one", f"--use_peft {first}")[0] == 0
    assert (
        train("causal", one / "adapter", text, two := tmp_path / "two", "--use_peft --bf16 --learning_rate 0")[0] == 0
    )
    main(["export", str(two / "checkpoint-2"), "--output", str(tmp_path / "exported")])
    for folder in (two, tmp_path / "exported"):
        found, wanted = (load_file(path / "model.safetensors") for path in (folder, one))
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0.01, check_dtype=False)
