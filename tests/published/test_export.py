"""`hf-pretrain export`. The sharded layouts are in `tests/cluster/test_matrix.py`."""

import re
import shutil
import sys

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from hf_pretrain import InputMethod
from hf_pretrain.cli import main

from ..cluster.runs import assert_identical, read, tensors
from ..launching import flags, kill_tree, run_recipe, started, wait_until
from .contract import publish, train


def export(*words, output):
    try:
        main(["export", *map(str, words), "--output", str(output)])
    except SystemExit as stop:
        return stop.code
    return 0


def scratch(text, folder, more="", recipe="causal_lm"):
    return run_recipe(recipe, flags(text, folder, f"--max_steps 3 --save_steps 1 --num_previews 0 {more}"))


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    assert scratch(text, folder := tmp_path_factory.mktemp("run")) == 0
    return folder


def mean_of(folders):
    return {name: torch.stack([tensors(folder)[name] for folder in folders]).mean(0) for name in tensors(folders[0])}


def test_a_run_gives_its_final_model_and_nothing_private(run, tmp_path):
    assert export(run, output=tmp_path) == 0  # An empty folder will do.
    assert_identical(tmp_path, run)
    files = (
        "README.md chat_template.jinja config.json eval_results.json generation_config.json loss.png model.safetensors"
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        *files.split(),
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert all(read(tmp_path / name) == read(run / name) for name in ("config.json", "generation_config.json"))


def test_an_unfinished_run_gives_its_newest_checkpoint_and_other_commands_say_so(text, tmp_path, capsys):
    assert scratch(text, run := tmp_path / "run", "--max_runtime 0.01") == 75
    assert export(run, output=tmp_path / "model") == 0 and "unfinished" in capsys.readouterr().err
    assert_identical(tmp_path / "model", run / "checkpoint-1")
    for words in (["generate", str(run), "a"], ["ime", str(run)], ["push", str(run), "owner/model"]):
        with pytest.raises(SystemExit):
            main(words)
        assert re.search("is unfinished.*checkpoint-1", capsys.readouterr().err)


def test_several_give_their_mean(run, tmp_path):
    sources = [run / f"checkpoint-{step}" for step in (1, 2)] + [run]
    assert export(*sources, output=tmp_path / "mean") == 0
    torch.testing.assert_close(tensors(tmp_path / "mean"), mean_of(sources))
    card = (tmp_path / "mean/README.md").read_text()
    assert "The mean of the weights at steps 1, 2, 3. This model was not evaluated." in card and "Results" not in card


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_mean_of_adapters_is_that_of_their_merged_models(kind, text, tmp_path):
    start, out = publish(tmp_path / "start", "causal", kind, tie_word_embeddings=True), tmp_path / "out"
    assert (
        train(
            "causal", start, text, out, "--use_peft --extend_vocab 5 --save_steps 1 --max_steps 3 --learning_rate 0.1"
        )[0]
        == 0
    )
    for step in (2, 3):
        assert export(out / f"checkpoint-{step}", output=tmp_path / str(step)) == 0
    assert export(out / "checkpoint-2", out / "checkpoint-3", output=tmp_path / "mean") == 0
    torch.testing.assert_close(tensors(tmp_path / "mean"), mean_of([tmp_path / "2", tmp_path / "3"]))


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ("--seed 1", "two runs, whose seed differs"),
        ("--learning_rate 0.1", "two runs, whose (learning_rate|.*_lr_ratio) differs"),
        ("--config_overrides num_attention_heads=8,head_dim=16,num_key_value_heads=4", "head_dim was 32, and is 16"),
        ("--max_grad_norm 0.5", "two runs, whose max_grad_norm differs"),
        ("--tokenizer_kind wordpiece", "differ|vocab_size"),
    ],
)
def test_checkpoints_of_another_run_are_refused(more, reason, run, text, tmp_path, capsys):
    assert scratch(text, other := tmp_path / "other", f"{more} --max_steps 3") == 0
    assert export(run / "checkpoint-1", other / "checkpoint-2", output=tmp_path / "mean") == 2
    assert (
        re.search(f"do not belong together: .*({reason})", capsys.readouterr().err) and not (tmp_path / "mean").exists()
    )


def test_runs_that_continue_one_model_belong_together(llama, text, tmp_path, capsys):
    other = publish(tmp_path / "other", "causal", "llama", initializer_range=0.1)
    for name, start, more in (("a", llama, ""), ("b", llama, "--seed 1"), ("c", other, ""), ("d", llama, "--use_peft")):
        assert train("causal", start, text, tmp_path / name, more)[0] == 0
    statuses = [
        export(tmp_path / "a", tmp_path / name / "checkpoint-2", output=tmp_path / f"a{name}") for name in "bcd"
    ]
    errors = capsys.readouterr().err
    assert statuses == [0, 2, 2] and "began from different weights" in errors and "one is an adapter" in errors


def test_an_adapter_needs_its_own_base_wherever_that_is(llama, text, tmp_path, capsys):
    assert train("causal", llama, text, out := tmp_path / "out", "--use_peft --bf16")[0] == 0
    moved, other = (
        llama.rename(tmp_path / "moved"),
        publish(tmp_path / "other", "causal", "llama", initializer_range=0.1),
    )
    for more, message in (([], "Say where it is"), (["--model_name_or_path", other], "trained on other weights")):
        assert (
            export(out / "checkpoint-2", *more, output=tmp_path / "model") == 2 and message in capsys.readouterr().err
        )
    assert export(out / "checkpoint-2", "--model_name_or_path", moved, output=tmp_path / "model") == 0
    assert_identical(tmp_path / "model", out)


def test_a_start_that_was_named_by_a_relative_path_is_found_from_anywhere(llama, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train("causal", "start", text, "out", "--use_peft")[0] == 0
    monkeypatch.chdir("out/checkpoint-2")
    assert export(".", output=tmp_path / "model") == 0
    assert_identical(tmp_path / "model", tmp_path / "out")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_git_lfs_pointer_is_named(name, llama, text, tmp_path, capsys):
    (llama / "model.safetensors").unlink()
    (llama / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert export(llama, output=tmp_path / "model") == train("causal", llama, text, tmp_path / "out")[0] == 2
    assert capsys.readouterr().err.count("only Git LFS pointers") == 2


def test_a_whole_checkpoint_does_without_its_start_and_says_so(llama, text, tmp_path, capsys):
    assert train("causal", llama, text, out := tmp_path / "out")[0] == 0
    shutil.rmtree(llama)
    assert export(out / "checkpoint-2", output=tmp_path / "model") == 0 and "is gone" in capsys.readouterr().err
    assert_identical(tmp_path / "model", out)


@pytest.mark.parametrize("dtype", ["bfloat16", "fp16"])
def test_dtype(dtype, run, tmp_path):
    assert export(run / "checkpoint-3", "--dtype", dtype, output=tmp_path) == 0
    wanted = torch.float16 if dtype == "fp16" else torch.bfloat16
    assert tf.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == wanted
    torch.testing.assert_close(
        tensors(tmp_path), {name: one.to(wanted) for name, one in tensors(run).items()}, rtol=0, atol=0
    )


def test_a_value_that_float16_cannot_hold_is_refused(llama, tmp_path, capsys):
    save_file(
        load_file(llama / "model.safetensors") | {"model.norm.weight": torch.full([32], 1e5)},
        llama / "model.safetensors",
    )
    assert export(llama, "--dtype", "float16", output=tmp_path / "model") == 2
    assert "too large for float16" in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == [
        "start"
    ]


def test_a_pinyin_model_still_types(text, tmp_path):
    assert scratch(text, tmp_path / "run", "--eval_runs 2", "pinyin") == 0
    assert export(tmp_path / "run", output=tmp_path / "model") == 0
    one, other = (InputMethod.from_pretrained(tmp_path / name).candidates("nihao") for name in ("run", "model"))
    assert one == other and "CC BY-SA" in (tmp_path / "model/README.md").read_text()


def test_bad_input_gets_one_line_and_changes_nothing(run, tmp_path, capsys):
    damaged = shutil.copytree(run / "checkpoint-1", tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"cut")
    (mine := tmp_path / "mine").mkdir()
    (mine / "model.gguf").write_text("Mine.")
    cases = [
        ([run], mine, "exists already"),
        ([run], run, "exists already"),
        ([run, "--format", "gguf"], mine, "exists already"),
        ([run], tmp_path / "new.gguf", "Add --format gguf"),
        ([run], mine / "model.gguf/inside", "Cannot write"),
        ([damaged], tmp_path / "new", "not a valid checkpoint"),
        ([tmp_path / "nowhere"], tmp_path / "new", "not a folder"),
        ([mine], tmp_path / "new", "holds no model"),
        ([run / "checkpoint-3", run], tmp_path / "new", "named twice"),
    ]
    for words, output, message in cases:
        assert export(*words, output=output) == 2 and re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)
    assert (
        sorted(path.name for path in tmp_path.iterdir()) == ["damaged", "mine"]
        and (mine / "model.gguf").read_text() == "Mine."
    )


def test_a_kill_leaves_no_half_model(run, tmp_path):
    script = "import time, hf_pretrain.export.folder as f, hf_pretrain.cli as c\n"
    script += "f.model_files = lambda _: time.sleep(99); c.main()"
    with started([sys.executable, "-c", script, "export", str(run), "--output", str(tmp_path / "model")]) as process:
        wait_until(lambda: any(tmp_path.glob("*/model.safetensors")), process)
        assert export(run, output=tmp_path / "model") == 2  # The other one is at work.
        kill_tree(process)
    assert not (tmp_path / "model").exists()
    assert export(run, output=tmp_path / "model") == 0 and [path.name for path in tmp_path.iterdir()] == ["model"]
