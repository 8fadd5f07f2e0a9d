import json
import os
import shutil
import sys

import pytest

from hf_pretrain import latest_checkpoint

from ..cluster import ranks
from ..launching import ROOT, flags, launch, started
from . import scenarios


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    ranks.run(scenarios.run_all, [folder := tmp_path_factory.mktemp("two")], "cpu2").check()
    return folder


@pytest.fixture(scope="module")
def two(root):
    return json.loads((root / "results.json").read_text())


@pytest.mark.parametrize("name", ["losses", "stock_trainer", "metrics", "sharded"])
def test_two_processes_give_what_one_does(name, two, tmp_path):
    for key, expected in getattr(scenarios, name)(tmp_path).items():
        assert expected and two[name][key] == pytest.approx(expected, abs=1e-5), key


def test_so_does_the_pinyin_model_in_the_stock_trainer(two, tmp_path):
    assert two["pinyin"] == pytest.approx(scenarios.pinyin(tmp_path), abs=1e-5)


def test_from_two_processes_to_one_and_back(two, root, tmp_path):
    whole, middle = scenarios.elastic(tmp_path), scenarios.elastic(root / "elastic", 4)
    ranks.run(scenarios.run_last_leg, [root], "cpu2").check()
    last = json.loads((root / "last.json").read_text())
    assert two["first leg"]["rows"] + middle["rows"] + last["rows"] == whole["rows"] and len(whole["rows"]) == 48
    assert last["losses"] == pytest.approx(whole["losses"], abs=1e-5)


def test_a_signal_to_one_rank_stops_both_at_one_step(two):
    assert two["signal"] == [["SIGTERM", 2, True]] * 2


def test_rank_0_may_save_the_model_alone(root):
    assert (root / "alone/model.safetensors").exists()


def test_every_ranks_files_count(two, root):
    assert two["sharded"]["damage"] is None
    for run, name in (("c", "shards/__1_0.distcp"), ("d", "rng_state_1.pth")):
        (root / run / "checkpoint-2" / name).unlink()
        assert latest_checkpoint(root / run) is None


def test_syncing_twice_counts_nothing_twice_and_ranks_draw_their_own_noise(two):
    first, second = two["meters"]
    assert first[:3] == second[:3] == [1.75, 4, 7] and first[3] != second[3]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
def test_mpirun_starts_one_job_that_prepares_once(text_file, tmp_path):
    port = ranks.free_port()
    local = ["--oversubscribe", "--mca", "btl", "self,vader", *["--allow-run-as-root"] * (os.geteuid() == 0)]
    words = ["mpirun", *local, "-n", "2", "-x", "MASTER_ADDR=127.0.0.1", "-x", f"MASTER_PORT={port}", sys.executable]
    words += ["-m", "hf_pretrain.recipes.bart", *flags(text_file, tmp_path / "out", "--max_steps 2")]
    with started(words, {"HF_PRETRAIN_CACHE": str(tmp_path / "cache")}) as process:
        output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    assert "a step, 2 processes." in output and output.count("Preparing: 0.00") == output.count("Finished.") == 1


@pytest.mark.parametrize("path", sorted(ROOT.glob("accelerate_configs/*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_config(path):
    from accelerate.commands.config.config_args import load_config_from_file

    config = load_config_from_file(str(path))
    kinds = {"sing": "NO", "deep": "DEEPSPEED"} | dict.fromkeys(["fsdp", "hsdp", "cont"], "FSDP")
    kind = kinds.get(path.stem[:4], "MULTI_GPU")
    assert config.distributed_type == kind and (config.mixed_precision == "fp16") == ("fp16" in path.stem)


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("config", ["multi_gpu_fp16", "multi_gpu_bf16", "fsdp2", "deepspeed_zero2", "deepspeed_zero3"])
def test_gpus_resume_exactly(config, text_file, tmp_path):
    if "deepspeed" in config:
        pytest.importorskip("deepspeed")
    words = flags(text_file, tmp_path, "--max_steps 6 --save_steps 3 --dropout 0.1 --full_determinism")
    launch("recipes/bart.py", words, 2, config=config)
    expected = (tmp_path / "model.safetensors").read_bytes()
    shutil.rmtree(tmp_path / "checkpoint-6")
    assert "Resuming" in launch("recipes/bart.py", words, 2, config=config)
    assert (tmp_path / "model.safetensors").read_bytes() == expected
