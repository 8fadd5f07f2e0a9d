"""A resume takes its settings from the checkpoint, and refuses what would make the result a lie."""

import resource
import shutil

import pytest
import torch
from hf_pretrain.recipes.bart import BartArguments
from hf_pretrain.recipes.pinyin import PinyinArguments

from hf_pretrain.runner.settings.hardware import set_threads

from ..launching import final_weights, flags, parse_settings, run_recipe
from ..parts import make_model, make_tokenizer
from ..recipes.test_recipes import read

SETTINGS = "--max_steps 9 --learning_rate 0.003 --mask_ratio 0.2 --seed 7"


@pytest.fixture(scope="module")
def whole(text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert run_recipe("bart", flags(text_file, folder, SETTINGS)) == 0
    return folder


def test_a_small_run_keeps_the_step_before_its_decay(whole):
    assert sorted(path.name for path in whole.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-9"]


def test_the_folder_alone_resumes_a_run(whole, tmp_path, capsys):
    shutil.copytree(whole / "checkpoint-3", tmp_path / "checkpoint-3")
    assert run_recipe("bart", ["--output_dir", tmp_path]) == 2
    assert "Give --train_file again" in capsys.readouterr().err
    shutil.copy(whole / "settings.json", tmp_path)
    assert run_recipe("bart", ["--output_dir", tmp_path]) == 0
    assert final_weights(tmp_path) == final_weights(whole) and "--mask_ratio 0.2" in capsys.readouterr().out


def test_a_copied_checkpoint_needs_only_its_data_and_flags_still_win(whole, text_file, tmp_path):
    shutil.copytree(whole / "checkpoint-3", tmp_path / "checkpoint-3")
    assert run_recipe("bart", ["--output_dir", tmp_path, "--train_file", text_file, "--max_tokens", 500]) == 0
    assert read(tmp_path / "settings.json").items() >= {"learning_rate": 0.003, "max_steps": -1, "seed": 7}.items()


@pytest.mark.parametrize("change", ["--vocab_size 300", "--model_size small"])
def test_what_cannot_change_is_refused(change, whole, text_file, tmp_path, capsys):
    folder = shutil.copytree(whole, tmp_path / "run")
    assert run_recipe("bart", flags(text_file, folder, f"{SETTINGS} {change}")) == 2
    assert f"made with {change.split()[0]}" in capsys.readouterr().err
    assert all(read(folder / name) == read(whole / name) for name in ("settings.json", "status.json"))


def test_other_starting_weights_are_refused_and_moved_ones_are_not(text_file, tmp_path, capsys):
    tokenizer = make_tokenizer("wordpiece")
    for name in "ab":
        model = make_model("bart", tokenizer)
        model.model.encoder.layers[0].fc1.weight.data += name == "b"
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)

    def run(start):
        return run_recipe("bart", flags(text_file, tmp_path / "out", f"--max_steps 1 --{start}"))

    assert run(f"model_name_or_path {tmp_path}/a") == 0
    assert run(f"model_name_or_path {tmp_path}/b") == run(f"config_name {tmp_path}/a") == 2
    assert "began from the weights of a, and this command starts from the weights of b" in capsys.readouterr().err
    assert run(f"model_name_or_path {(tmp_path / 'a').rename(tmp_path / 'moved')}") == 0
    assert run(f"model_name_or_path {tmp_path}/out/checkpoint-1") == 0


def test_a_full_disk_at_the_final_save_is_named(text_file, tmp_path, capsys):
    words, limits = flags(text_file, tmp_path, "--max_steps 1"), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert run_recipe("bart", words) == 0
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        assert run_recipe("bart", words) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    status = read(tmp_path / "status.json")
    assert status["status"] == "failed" and "is full" in status["reason"] in capsys.readouterr().err


def test_the_evaluation_batch_follows_a_recipes_own_default():
    args, _ = parse_settings(PinyinArguments, ["--train_file", "a.txt"])
    assert args.per_device_eval_batch_size == args.per_device_train_batch_size == 256


@pytest.mark.parametrize(("more", "threads"), [([], 6), (["--num_threads", "3"], 3)])
def test_a_lone_launched_process_takes_all_cores_whatever_its_files_are_called(more, threads, monkeypatch):
    args, chosen = parse_settings(BartArguments, ["--train_file", "forum_threads.jsonl", "--use_cpu", *more])[0], []
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr("hf_pretrain.runner.settings.hardware.available_cores", lambda: 12)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 6)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    set_threads(args)
    assert chosen == [threads]
