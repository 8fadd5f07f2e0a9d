"""A recipe's weights and stages, across resumes."""

import re
import shutil

import pytest

from hf_pretrain.checkpointing.checkpoint import Checkpoint

from ..launching import flags, run_recipe
from ..parts import distinct_documents, write_jsonl

STAGED = "--max_tokens 2560 --global_batch_size 2 --save_steps 20 --train_weights 1 0"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    return [
        write_jsonl(folder / f"{name}.jsonl", distinct_documents(size, size)) for name, size in (("a", 30), ("b", 300))
    ]


@pytest.fixture(scope="module")
def staged(files, tmp_path_factory):
    """40 steps, of which the last 8 are on b."""
    folder = tmp_path_factory.mktemp("staged")
    words = [*flags(None, folder, STAGED), "--stages", '{"start": 0.8, "weights": [0, 1]}', "--train_file", *files]
    assert run_recipe("causal_lm", words) == 0
    return folder


def position(folder):
    return Checkpoint.open(folder, verify=False).position


def halfway(staged, folder):
    return shutil.copytree(staged, folder / "run", ignore=shutil.ignore_patterns("checkpoint-4*"))


def test_a_stage_begins_at_the_same_sample_under_another_batch(staged, tmp_path, capsys):
    folder = halfway(staged, tmp_path)
    assert run_recipe("causal_lm", ["--output_dir", folder, "--global_batch_size", 8]) == 0
    assert position(folder).mixture["start"] == position(staged).mixture["start"] > 0.75 * position(staged).samples
    assert position(folder).mixture["corpora"][0]["before"] == position(staged).mixture["corpora"][0]["before"]
    history, logged = position(folder).mixture["history"], re.findall(r"from step (\d+)", capsys.readouterr().out)
    assert list(map(int, logged)) == [stage["step"] for stage in history] == [1, 24]


def test_an_empty_list_removes_the_stored_stages(staged, tmp_path, capsys):
    (config := tmp_path / "none.yaml").write_text("stages: []\n")
    words = ["--output_dir", halfway(staged, tmp_path), "--config", config]
    assert run_recipe("causal_lm", words) == 2 and "stages (was" in capsys.readouterr().err
    assert run_recipe("causal_lm", [*words, "--accept_data_change"]) == 0
    assert [stage["shares"] for stage in position(words[1]).mixture["history"]] == [{"a": 1, "b": 0}]


def test_a_longer_run_warns_and_names_the_plateau(staged, tmp_path, capsys):
    folder = shutil.copytree(staged, tmp_path / "run")
    assert run_recipe("causal_lm", ["--output_dir", folder, "--max_tokens", 4000, "--save_total_limit", 1]) == 0
    warning = re.search("The run now ends.*", capsys.readouterr().out)[0]
    assert "learning rate jumps" in warning and "mixture changes" in warning
    plateau = re.search(r"--resume_from_checkpoint (\S+)\.$", warning)[1]
    assert (
        run_recipe("causal_lm", ["--output_dir", folder, "--max_tokens", 4000, "--resume_from_checkpoint", plateau])
        == 0
    )
    assert "The run now ends" not in capsys.readouterr().out


def test_a_corpus_of_weight_0_is_no_part_of_an_epoch(files, tmp_path, capsys):
    words = [*flags(None, tmp_path, "--num_train_epochs 2 --train_weights 1 0"), "--train_file", *files]
    for more in (["--dry_run"], []):
        assert run_recipe("causal_lm", words + more) == 0
        passes = map(float, re.findall(r"makes (\S+) passes", capsys.readouterr().out))
        assert next(passes) == pytest.approx(2, abs=0.05) and not any(passes)
