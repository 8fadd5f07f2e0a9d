"""Defaults that follow from a model's shape and a run's length, and the plan that shows them."""

import gzip
import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as tf
from hf_pretrain.recipes.causal_lm import CausalArguments
from hypothesis import given
from hypothesis import strategies as st

import hf_pretrain as hp
from hf_pretrain.distributed.topology import Topology
from hf_pretrain.modeling.config import apply_overrides
from hf_pretrain.modeling.init import initialize
from hf_pretrain.runner.corpus_size import estimate_tokens
from hf_pretrain.runner.planning.machines import machine_for
from hf_pretrain.runner.planning.step import StepModel
from hf_pretrain.runner.settings.rules import split_batch
from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.reading.records import ReadOptions
from hf_pretrain.text.tokenization.vocabulary import Vocabulary
from hf_pretrain.training.optim.optimizers import make_optimizer

from ...cluster import ranks
from ...launching import final_weights, parse_settings, run_recipe
from ...parts import arguments, distinct_documents, make_model, make_tokenizer, write_jsonl
from ...recipes.test_recipes import read

TOKENIZER = make_tokenizer("wordpiece")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("text") / "text.jsonl", distinct_documents(300))


def words(text, out, more=""):
    common = "--model_size tiny --max_length 32 --eval_strategy no --max_eval_samples 4 --num_previews 0"
    return f"--train_file {text} --output_dir {out} {common} {more}".split()


def plan(capsys, text, out, more, recipe="causal_lm"):
    assert run_recipe(recipe, words(text, out, f"--dry_run {more}")) == 0 and not out.exists()
    return capsys.readouterr().out


def setting(output, name):
    return float(re.search(rf"--{name} (\S+)", output)[1])


@given(st.integers(1, 4096), st.integers(1, 64), st.integers(1, 128))
def test_a_global_batch_is_kept_on_any_number_of_devices(rows, largest, devices):
    micro_batch, accumulation = split_batch(rows, largest, devices)
    assert micro_batch <= largest and 0 <= micro_batch * accumulation * devices - rows < devices


@pytest.mark.parametrize(
    ("word", "count"), [("20B", 2e10), ("500M", 5e8), ("2e10", 2e10), ("1.5k", 1500), ("1,000", 1000)]
)
def test_counts_are_read_as_people_write_them(word, count):
    assert parse_settings(CausalArguments, ["--max_tokens", word])[0].max_tokens == count


@pytest.mark.parametrize("flags", ["--max_tokens 1.5", "--max_tokens 20GB", "--max_tokens 1,5", "--plan_gpus 8xH100"])
def test_what_is_unclear_is_refused(flags):
    with pytest.raises(hp.InputError, match="whole number|--dry_run"):
        parse_settings(CausalArguments, flags.split())


@pytest.mark.parametrize("recipe", ["bart", "causal_lm", "mlm", "t5", "pinyin"])
def test_a_dry_run_prints_the_plan_of_the_real_one(recipe, text, tmp_path, capsys):
    more = "--max_steps 2" + " --eval_runs 1 --per_device_train_batch_size 4" * (recipe == "pinyin")
    planned = plan(capsys, text, tmp_path / "out", more, recipe)
    assert run_recipe(recipe, words(text, tmp_path / "out", more)) == 0
    real = capsys.readouterr().out
    for line in ("Model", "Hardware", "Batch", "Optimizer", "Disk"):
        assert re.search(f" {line}: .*", planned)[0] == re.search(f" {line}: .*", real)[0]
    size = sum(path.stat().st_size for path in (tmp_path / "out/checkpoint-2").iterdir())
    assert float(re.search(r"Disk: (\S+) GB", real)[1]) == pytest.approx(size / 1e9, abs=0.006)


def test_the_rules_follow_width_length_and_passes_and_flags_win(text, tmp_path, capsys):
    short, long, wide, by_hand = (
        plan(capsys, text, tmp_path / "out", more)
        for more in (
            "--num_train_epochs 1",
            "--max_tokens 50M",
            "--num_train_epochs 1 --config_overrides hidden_size=512",
            "--max_tokens 50M --learning_rate 0.001 --dropout 0 --per_device_train_batch_size 3",
        )
    )
    assert setting(short, "learning_rate") == 2 * setting(wide, "learning_rate") > setting(long, "learning_rate")
    assert [setting(one, "dropout") for one in (short, long, by_hand)] == [0, 0.1, 0]
    assert "Batch: 8 rows" in short and "Batch: 512 rows (32 x 16" in long and "Batch: 3 rows" in by_hand
    assert setting(by_hand, "learning_rate") == 0.001
    assert "few tokens" in short and "repeated text" in long and "repeated text" not in short


@pytest.mark.parametrize(
    ("recipe", "more", "ratio"),
    [("t5", "", 25), ("bart", "", 0.5), ("causal_lm", "", 25), ("causal_lm", "--init normal", 0.5)],
)
def test_an_embedding_that_starts_large_gets_a_large_rate(recipe, more, ratio, text, tmp_path, capsys):
    assert setting(plan(capsys, text, tmp_path / "out", more, recipe), "embedding_lr_ratio") == ratio


@pytest.mark.parametrize(("size", "parameters"), [("125m", 125e6), ("350m", 350e6), ("1b", 1e9), ("3b", 3e9)])
def test_the_sizes_have_their_names(size, parameters, text, tmp_path, capsys):
    vocabulary = 50_000 if size == "3b" else 32_000
    output = plan(capsys, text, tmp_path / "out", f"--model_size {size} --config_overrides vocab_size={vocabulary}")
    found = int(re.search(r"Qwen3ForCausalLM, (\S+) parameters", output)[1].replace(",", ""))
    assert found == pytest.approx(parameters, rel=0.03)


@pytest.mark.parametrize(
    ("recipe", "steps", "init"), [("bart", 500, "shaped"), ("bart", 2000, "normal"), ("t5", 2000, "shaped")]
)
def test_only_a_short_run_of_bart_starts_as_a_copier(recipe, steps, init, text, tmp_path, capsys):
    more = f"--max_steps {steps} --global_batch_size 64"
    assert f"--init {init}" in plan(capsys, text, tmp_path / "out", more, recipe)


def test_a_plan_for_other_gpus_says_what_fits_and_what_is_far_off(text, tmp_path, capsys):
    more = "--model_size 3b --max_length 2048 --max_tokens 60B --save_steps 0.5 --plan_gpus"
    large, small, single = (
        plan(capsys, text, tmp_path / "o", f"{more} {gpus}") for gpus in ("8xH200", "8xRTX4090", "T4")
    )
    assert re.search(r"Batch: \d+ rows", large)[0] == re.search(r"Batch: \d+ rows", single)[0]
    assert "not fit" not in large and "fsdp2.yaml" in small and "even sharded" in single
    assert "first checkpoint is" not in large and "With 5 kept" in large
    assert "first checkpoint is" in plan(capsys, text, tmp_path / "o", f"--save_minutes 0 {more} 8xH200")
    assert "nearest: --model_size 3b" in large
    hours = float(re.search(r"Time: about (\S+) hours", large)[1].replace(",", ""))
    mfu = int(re.search(r"mfu of (\d+)%", large)[1]) / 100
    assert 1 < hours / (6 * 2.7e9 * 60e9 / (mfu * 8 * 989e12) / 3600) < 1.25  # Attention comes on top.
    assert run_recipe("causal_lm", words(text, tmp_path / "o", "--dry_run --plan_gpus 8xZ9")) == 2


def test_a_dry_run_of_lora_and_of_a_resume_changes_nothing(text, tmp_path, capsys):
    assert run_recipe("causal_lm", words(text, tmp_path / "a", "--max_steps 1")) == 0
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert "of them" in plan(capsys, text, tmp_path / "b", f"--model_name_or_path {tmp_path}/a --use_peft")
    assert run_recipe("causal_lm", words(text, tmp_path / "a", "--dry_run --max_steps 5")) == 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_resume_keeps_its_rules_and_its_batch_on_two_processes(text, tmp_path):
    assert run_recipe("causal_lm", words(text, tmp_path, "--max_steps 4 --save_steps 2 --global_batch_size 64")) == 0
    first, whole = read(tmp_path / "settings.json"), final_weights(tmp_path)
    assert (first["gradient_accumulation_steps"], first["architecture"]) == (2, "qwen3")
    shutil.rmtree(tmp_path / "checkpoint-4")
    assert run_recipe("causal_lm", ["--output_dir", tmp_path]) == 0 and final_weights(tmp_path) == whole
    output = ranks.run("causal_lm", words(text, tmp_path, "--max_steps 5"), "cpu2").check()
    assert "64 rows a step, 2 processes" in output
    assert read(tmp_path / "settings.json")["learning_rate"] == first["learning_rate"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.parquet"])
def test_the_size_of_text_is_estimated_from_a_part_of_it(name, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.runner.corpus_size.SAMPLE_BYTES", 400_000)
    texts = distinct_documents(12_000)
    rows = [{"id": "x" * 100, "text": one} for one in texts]
    lines = json.dumps(rows) if name == "a.json" else "\n".join(map(json.dumps, rows))
    (tmp_path / name).write_bytes(gzip.compress(lines.encode(), 1) if name.endswith("gz") else lines.encode())
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    estimate = estimate_tokens(Documents(tmp_path / name, ReadOptions()), Vocabulary.of(TOKENIZER))
    assert estimate == pytest.approx(sum(len(one) + 1 for one in texts), rel=0.1)


def test_each_table_gets_its_rate_and_no_decay(tmp_path):
    model = make_model("gpt2", TOKENIZER, tie_word_embeddings=False)
    args = arguments(tmp_path, optimizer="muon", embedding_lr_ratio=4, head_lr_ratio=2, position_lr_ratio=0.5)
    groups = {id(one): group for group in make_optimizer(model, args).param_groups for one in group["params"]}
    names = ("transformer.wte", "lm_head", "transformer.wpe", "transformer.h.0.mlp.c_fc")
    found = [groups[id(model.get_submodule(name).weight)] for name in names]
    assert [(one["lr"], one["weight_decay"]) for one in found] == [(0.04, 0), (0.02, 0), (0.005, 0), (0.01, 0.01)]


@pytest.mark.parametrize("kind", ["bart", "t5", "bert", "modernbert", "qwen3", "gpt2"])
def test_the_blocks_of_each_family_start_at_zero(kind):
    initialize(
        model := make_model(kind, TOKENIZER, **{"cls_token_id": 2, "sep_token_id": 3} if "modern" in kind else {})
    )
    zeros = sum(one.ndim == 2 and not one.any() for one in model.parameters())
    assert zeros == {"bart": 4, "t5": 5}.get(kind, 2)


def test_a_fresh_bart_already_prefers_the_token_in_its_source():
    config = tf.BartConfig(vocab_size=500, d_model=128, encoder_layers=2, decoder_layers=2, init_std=0.056)
    config.encoder_attention_heads = config.decoder_attention_heads = 4
    torch.manual_seed(0)
    model, ids = tf.BartForConditionalGeneration(config).eval(), torch.randint(5, 500, (8, 40))

    def gain():
        return (model(ids.roll(1, 0), labels=ids).loss - model(ids, labels=ids).loss).item()

    assert abs(gain()) < 0.05
    initialize(model)
    assert gain() > 0.25


@pytest.mark.parametrize("layers", [2, 7])
def test_the_number_of_layers_can_be_overridden(layers, text, tmp_path):
    more = f"--max_steps 1 --config_overrides num_hidden_layers={layers}"
    assert run_recipe("causal_lm", words(text, tmp_path, more)) == 0
    assert read(tmp_path / "config.json")["layer_types"] == ["full_attention"] * layers


def test_more_layers_repeat_the_pattern_and_a_contradiction_is_named(text, tmp_path, capsys):
    config = tf.Gemma3TextConfig(num_hidden_layers=8)
    apply_overrides(config, "num_hidden_layers=20")
    assert config.layer_types == tf.Gemma3TextConfig(num_hidden_layers=20).layer_types
    assert run_recipe("causal_lm", words(text, tmp_path, '--config_overrides layer_types=["full_attention"]')) == 2
    assert "num_hidden_layers" in capsys.readouterr().err


def gigabytes(output):
    return float(re.search(r"Memory: about (\S+) GB", output)[1])


@pytest.mark.parametrize(
    ("more", "precision"), [("T4", "fp32"), ("T4 --fp16", "fp16"), ("H100", "bf16"), ("H100 --bf16 false", "fp32")]
)
def test_a_plan_has_the_precision_that_the_card_would_get(more, precision, text, tmp_path, capsys):
    assert f"GB), in {precision}" in plan(capsys, text, tmp_path / "out", f"--plan_gpus {more}")


@pytest.mark.parametrize(
    ("recipe", "more", "batch"),
    [
        ("bart", "base --max_length 512 --plan_gpus 8xH100", "32 x 1"),
        ("bart", "base --max_length 512 --plan_gpus 1xH100", "32 x 8"),
        ("bart", "base --max_length 512 --plan_gpus 8xH100 --per_device_train_batch_size 16", "16 x 2"),
        ("causal_lm", "125m --max_length 2048 --plan_gpus 1xT4", "4 x 64"),
    ],
)
def test_the_micro_batch_follows_the_card_unless_it_is_given(recipe, more, batch, text, tmp_path, capsys):
    output = plan(capsys, text, tmp_path / "out", f"--global_batch_size 256 --model_size {more}", recipe)
    assert f"Batch: 256 rows ({batch} " in output and "not fit" not in output


def test_a_plan_follows_the_back_end_and_the_compiler(text, tmp_path, capsys, monkeypatch):
    more = "--model_size 1b --max_length 4096 --max_steps 500 --per_device_train_batch_size 2 --plan_gpus 8xH100"
    ddp, eager = (plan(capsys, text, tmp_path / "out", f"{more} --torch_compile {on}") for on in ("true", "false"))
    mfus = [int(re.search(r"mfu of (\d+)%", output)[1]) for output in (ddp, eager)]
    assert mfus[0] > 1.3 * mfus[1] and gigabytes(ddp) < gigabytes(eager) and "compiled blocks" not in eager
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_VERSION", "2")
    sharded = plan(capsys, text, tmp_path / "out", more)
    assert "Back end: FSDP2" in sharded and gigabytes(sharded) < 0.7 * gigabytes(ddp)
    assert "Back end: one process" in plan(capsys, text, tmp_path / "out", "")  # A CPU cannot shard.


def test_only_zero_3_shards_the_weights():
    args = parse_settings(CausalArguments, "--dry_run --plan_gpus 8xH100 --max_length 1".split())[0]
    model, machine = make_model("llama", TOKENIZER), machine_for(args)
    zero = (machine._replace(topology=Topology(f"zero{stage}", 0, 8)) for stage in (2, 3))
    two, three = (StepModel(model, args, one) for one in zero)
    assert two.machine.topology.optimizer_shards == three.machine.topology.optimizer_shards == 8
    assert (two.machine.topology.weight_shards, three.machine.topology.weight_shards) == (1, 8)
    assert two.memory(1, 1) > 4 * model.num_parameters()


@pytest.mark.parametrize(
    ("recipe", "more", "size"),
    [
        ("causal_lm", "--plan_gpus 8xH100 --max_tokens 20B", "1b"),
        ("causal_lm", "--plan_gpus 8xH100 --plan_tokens 1B", "125m"),  # Three epochs.
        ("causal_lm", "--plan_gpus 1xT4 --max_tokens 20B", "350m"),
        ("causal_lm", "--plan_gpus 1xH100", "tiny"),
        ("mlm", "--plan_gpus 8xH100 --max_tokens 20B", "large"),
        ("causal_lm", "--plan_gpus 8xH100 --max_tokens 20B --model_size small", "small"),
        ("causal_lm", "--max_tokens 20B", "small"),
    ],
)
def test_a_gpu_run_takes_the_size_that_its_tokens_suit(recipe, more, size, text, tmp_path, capsys):
    TOKENIZER.save_pretrained(tmp_path)
    outputs = []
    for named in ("", f"--model_size {size}"):
        given = f"--train_file {text} --tokenizer_name {tmp_path} --output_dir {tmp_path}/out --dry_run {more} {named}"
        assert run_recipe(recipe, given.split()) == 0
        outputs.append(re.findall("(?:Model|Batch|Optimizer): .*", capsys.readouterr().out))
    assert outputs[0] == outputs[1] and len(outputs[0]) == 3


@pytest.mark.parametrize(
    "mixture",
    [
        "--train_weights 4 1",
        "--temperature 5",
        '--stages {"start":0.5,"weights":[1,0]}',
        '--stages {"start":3,"weights":[1,0]}',
    ],
)
def test_a_default_length_repeats_no_corpus_over_3_times(mixture, text, tmp_path, capsys):
    new = write_jsonl(tmp_path / "new.jsonl", distinct_documents(10, seed=1))
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    more = f"--train_file {new} {text} --tokenizer_name {tmp_path}/tokenizer {mixture}"

    def passes(output):
        return max(map(float, re.findall(r"makes (\S+) passes", output)))

    planned = plan(capsys, text, tmp_path / "out", more)
    assert 2.7 < passes(planned) <= 3 and setting(planned, "dropout") == 0
    if "--train_weights" in mixture:
        assert passes(plan(capsys, text, tmp_path / "out", f"{more} --num_train_epochs 3")) > 50
        for stop, status in (("--max_runtime 0.1", 75), ("", 0)):
            assert run_recipe("causal_lm", words(text, tmp_path / "out", f"{more} {stop}")) == status
            assert 2.7 < passes(capsys.readouterr().out) <= 3
