"""LoRA on frozen weights in 16 bits, and in 4."""

import re

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import hf_pretrain as hp
from hf_pretrain.cli import main

from ..cluster.runs import assert_identical, read
from .contract import publish, train
from .tiny import LOADERS, logits, tiny_model

WIDE = {"hidden_size": 64, "intermediate_size": 64}


@pytest.mark.parametrize(
    ("family", "kind", "more"),
    [
        ("causal", "llama", ""),
        ("causal", "qwen3", "--bf16 --extend_vocab 5"),
        ("causal", "gpt2", ""),
        ("seq2seq", "t5", ""),
    ],
)
def test_qlora_resumes_exactly_and_ends_as_the_model_that_it_trained(family, kind, more, text, tmp_path):
    start, whole, cut = publish(tmp_path / "start", family, kind), tmp_path / "whole", tmp_path / "cut"
    more += " --use_peft --load_in_4bit --max_steps 3"
    status, trained = train(family, start, text, whole, more)
    assert [status, *(train(family, start, text, cut, more + extra)[0] for extra in (" --max_runtime 0.01", ""))] == [
        0,
        75,
        0,
    ]
    assert_identical(cut, whole)
    model, report = LOADERS[family].from_pretrained(whole, output_loading_info=True)
    assert not any(report.values()) and "quantization_config" not in read(whole / "config.json")
    torch.testing.assert_close(
        logits(model, trained.shape[-1] - 1), trained, atol=0.02 if "bf16" in more else 1e-4, rtol=0
    )
    main(["export", str(whole / "checkpoint-3"), "--output", str(tmp_path / "exported")])
    assert_identical(tmp_path / "exported", whole)
    total, trains = (
        int(size.replace(",", ""))
        for size in re.search(r"(\S+) parameters.*\n.*Training (\S+)", (whole / "train.log").read_text()).groups()
    )
    assert (
        "vocab" in more or total - trains == tiny_model(family, kind).num_parameters()
    )  # Packed weights count in full.


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_that_was_saved_quantized_takes_lora_and_nothing_else(bits, text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # Where it repacks for inference.
    start = publish(tmp_path / "start", "causal", "llama", **WIDE)
    settings = tf.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    tf.AutoModelForCausalLM.from_pretrained(start, quantization_config=settings, device_map="cpu").save_pretrained(
        start
    )
    assert train("causal", start, text, tmp_path / "full")[0] == 2 and "Add --use_peft" in capsys.readouterr().err
    status, trained = train("causal", start, text, tmp_path / "out", "--use_peft")
    model, report = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert status == 0 and not any(report.values())
    torch.testing.assert_close(logits(model, trained.shape[-1] - 1), trained, atol=1e-4 if bits == 4 else 0.02, rtol=0)


@pytest.mark.parametrize(
    ("more", "frozen"), [("--bf16", {torch.bfloat16}), ("--load_in_4bit", {torch.float32, torch.uint8})]
)
def test_only_what_trains_needs_fp32(more, frozen, llama, text, tmp_path, monkeypatch):
    models = []
    monkeypatch.setattr(hp.Recipe, "train", lambda self, model, *_: models.append(model))
    train("causal", llama, text, tmp_path / "out", f"--use_peft --extend_vocab 5 {more}")
    dtypes = [{one.dtype for one in models[0].parameters() if one.requires_grad == trains} for trains in (False, True)]
    assert dtypes == [frozen, {torch.float32}]


def test_a_model_in_16_bits_ends_in_16_bits_and_resumes_in_another_precision(llama, text, tmp_path):
    tiny_model("causal", "llama").bfloat16().save_pretrained(llama)
    assert train("causal", llama, text, out := tmp_path / "out", "--use_peft --bf16 --max_runtime 0.01")[0] == 75
    assert train("causal", llama, text, out, "--use_peft --bf16 false")[0] == 0
    assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {torch.bfloat16}
    assert read(out / "config.json")["dtype"] == "bfloat16"


def test_4_bits_need_lora_and_cannot_join_a_run(llama, text, tmp_path, capsys):
    assert train("causal", llama, text, tmp_path / "out", "--load_in_4bit")[0] == 2
    assert train("causal", llama, text, tmp_path / "out", "--use_peft --max_runtime 0.01")[0] == 75
    assert train("causal", llama, text, tmp_path / "out", "--use_peft --load_in_4bit")[0] == 2
    errors = capsys.readouterr().err
    assert "no effect without --use_peft" in errors and "--load_in_4bit False, which cannot become True" in errors


def test_the_dry_run_plans_both_for_a_7b_model(llama, text_file, tmp_path, capsys):
    tf.LlamaConfig(max_position_embeddings=4096).save_pretrained(llama)  # A dry run reads no weights.
    needed = []
    for more in ("", "--load_in_4bit"):
        more += " --use_peft --max_length 2048 --dry_run --plan_gpus 1xA100-24GB --per_device_train_batch_size 2"
        assert train("causal", llama, text_file, tmp_path / "out", more)[0] == 0
        needed.append(float(re.search(r"_checkpointing, which takes about (\S+) GB", capsys.readouterr().out)[1]))
    assert 13.5 < needed[0] < 22 and needed[0] - needed[1] == pytest.approx(9.6, abs=1)
