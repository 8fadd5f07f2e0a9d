"""A longer context starts from what the model covers, and a default length stays within that."""

import copy
import json
import shutil

import pytest
import torch
import transformers as tf
from hf_pretrain.recipes.causal_lm import CausalArguments
from hf_pretrain.recipes.mlm import MlmArguments

from hf_pretrain import InputError
from hf_pretrain.modeling.config import apply_overrides
from hf_pretrain.runner.long_context import fit_context

from ..launching import final_weights, flags, parse_settings, run_recipe
from ..parts import make_model, make_tokenizer

TOKENIZER = make_tokenizer("wordpiece")
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 2.0, ORIGINAL: 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, ORIGINAL: 16, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 2.0}
TO_YARN = 'rope_scaling={"rope_type":"yarn","factor":4.0}'
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}


def config_of(kind="llama", rope=None, **changes):
    settings = {"max_position_embeddings": 32, "hidden_size": 16, "num_attention_heads": 2, "head_dim": 8}
    if rope:
        settings["rope_parameters"] = {"rope_theta": 1e4} | rope
    return tf.AutoConfig.for_model(kind, **settings | changes)


def extended(published, length=128, overrides=None):
    """The config of a run from these weights, as it is saved and loaded again."""
    config, given = copy.deepcopy(published), {"max_length": length, "config_overrides": overrides}
    apply_overrides(config, overrides)
    fit_context(config, published, CausalArguments(model_name_or_path="start", **given), None, given)
    assert config.max_position_embeddings >= length
    return type(config).from_dict(config.to_dict())


def base_for(ratio, base=1e4):
    return round(base * ratio ** (8 / 6))


@pytest.mark.parametrize(
    ("published", "overrides", "wanted"),
    [
        ({"max_position_embeddings": 2048, "trained_length": 32}, None, {"rope_theta": base_for(4)}),
        ({}, "max_position_embeddings=128", {"rope_theta": base_for(4)}),
        ({"rope": LINEAR}, None, {"factor": 8, "rope_theta": 1e4}),
        ({"rope": LLAMA3}, None, {"factor": 32, ORIGINAL: 16}),
        ({"rope": YARN}, None, {"factor": 4, ORIGINAL: 32}),  # It covers 64, though it names 32 positions.
        ({"rope": YARN | {"factor": 4.0}}, None, {"factor": 4}),
        ({"rope": YARN | {"factor": None}, "max_position_embeddings": 64}, None, {"factor": 4, "rope_theta": 1e4}),
        ({"rope": {"rope_type": "dynamic", "factor": 2.0}}, None, {"rope_theta": base_for(7)}),
        ({"max_position_embeddings": 2048, "trained_length": 32}, TO_YARN, {"factor": 4, ORIGINAL: 32}),
        ({}, f"max_position_embeddings=128,{TO_YARN}", {ORIGINAL: 32}),
        ({}, TO_YARN.replace("}", f',"{ORIGINAL}":24}}'), {ORIGINAL: 24}),
        ({"rope": LINEAR}, TO_YARN, {ORIGINAL: 16}),
        ({"rope": LLAMA3}, TO_YARN, {ORIGINAL: 16}),
        ({"kind": "mistral", "sliding_window": 16}, None, {"rope_theta": 1e4}),
        ({"kind": "mistral", "sliding_window": 64}, None, {"rope_theta": base_for(2)}),
        ({"kind": "mistral", "sliding_window": 16}, "sliding_window=32", {"rope_theta": base_for(2)}),
        ({"kind": "mistral", "sliding_window": 16}, "sliding_window=null", {"rope_theta": base_for(8)}),
        ({"kind": "gemma2", "sliding_window": 16, **BOTH_KINDS}, None, {"rope_theta": base_for(4)}),
        ({"kind": "cohere2", "sliding_window": 16, **BOTH_KINDS}, None, {"rope_theta": 1e4}),  # Full layers have none.
    ],
)
def test_a_longer_context_starts_from_what_the_model_covers(published, overrides, wanted):
    assert extended(config_of(**published), overrides=overrides).rope_parameters.items() >= wanted.items()


@pytest.mark.parametrize(("window", "local_base"), [(16, 1e4), (64, base_for(2))])
def test_each_kind_of_layer_is_stretched_as_far_as_it_sees(window, local_base):
    ropes = extended(config_of("gemma3_text", sliding_window=window, **BOTH_KINDS)).rope_parameters
    assert ropes["full_attention"]["rope_theta"] == base_for(4, 1e6)
    assert ropes["sliding_attention"]["rope_theta"] == local_base


@pytest.mark.parametrize("rope", [None, LINEAR, LLAMA3, YARN])
def test_two_extensions_equal_one(rope):
    once, twice = extended(config_of(rope=rope), 512), extended(extended(config_of(rope=rope), 128), 512)
    for name in ("rope_theta", "factor"):
        assert twice.rope_parameters.get(name, 1) == pytest.approx(once.rope_parameters.get(name, 1), rel=1e-4)


def test_a_factor_that_reaches_further_than_the_training_is_used_up_first():
    half = extended(config_of(), 64, TO_YARN)
    assert half.trained_length == 64
    assert [extended(half, length).rope_parameters["factor"] for length in (128, 256)] == [4, 8]


def test_longrope_stays_within_its_positions_and_is_refused_beyond():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 4.0, ORIGINAL: 32}
    published = config_of(rope=rope, max_position_embeddings=128)
    assert extended(published).rope_parameters == published.rope_parameters
    with pytest.raises(InputError, match="--config_overrides"):
        extended(published, 256)


def test_a_row_beyond_the_positions_that_yarn_covers_resumes(text_file, tmp_path):
    rope = YARN | {"rope_theta": 1e4}
    make_model("llama", TOKENIZER, max_position_embeddings=32, rope_parameters=rope).save_pretrained(tmp_path / "start")
    TOKENIZER.save_pretrained(tmp_path / "start")
    more = f"--model_name_or_path {tmp_path}/start --max_length 64 --max_steps 2 --save_steps 1 --num_previews 0"
    assert run_recipe("causal_lm", flags(text_file, tmp_path / "run", f"{more} --use_peft")) == 0
    assert (tmp_path / "run/adapter/adapter_config.json").exists()  # Its RoPE is the published one.
    shutil.copytree(tmp_path / "run/checkpoint-1", tmp_path / "cut/checkpoint-1")
    assert run_recipe("causal_lm", flags(text_file, tmp_path / "cut", f"{more} --use_peft")) == 0
    assert final_weights(tmp_path / "cut") == final_weights(tmp_path / "run")


@pytest.mark.parametrize("more", ["--max_length 64 --bf16", "--config_overrides rms_norm_eps=0.1"])
def test_an_adapter_that_peft_would_load_with_another_config_is_only_merged(more, text_file, tmp_path):
    start = make_model("llama", TOKENIZER, max_position_embeddings=32)
    for part in (start, TOKENIZER):
        part.save_pretrained(tmp_path / "start")
    more += f" --model_name_or_path {tmp_path}/start --use_peft --max_steps 1 --warmup_steps 0 --num_previews 0"
    assert run_recipe("causal_lm", flags(text_file, tmp_path / "run", more)) == 0
    assert not any((tmp_path / "run").glob("*adapter*"))
    merged = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    assert not torch.equal(merged.model.layers[0].mlp.up_proj.weight, start.model.layers[0].mlp.up_proj.weight)


@pytest.mark.parametrize(
    ("kind", "changes", "by_tokenizer", "length"),
    [
        ("llama", {"max_position_embeddings": 2048, "trained_length": 64}, 10**30, 64),
        ("llama", {"max_position_embeddings": 2048}, 2048, 512),
        ("gpt2", {"max_position_embeddings": 128}, 10**30, 128),
        ("bert", {"max_position_embeddings": 512}, 48, 48),
    ],
)
def test_a_default_length_is_at_most_the_trained_one(kind, changes, by_tokenizer, length, tmp_path):
    tf.AutoConfig.for_model(kind, **changes).save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"model_max_length": by_tokenizer}))
    words, recipe = ["--model_name_or_path", str(tmp_path)], MlmArguments if kind == "bert" else CausalArguments
    for more, wanted in ((["--max_steps", "0"], length), ([], length), (["--max_length", "96"], 96)):
        assert parse_settings(recipe, words + more)[0].max_length == wanted
