"""The launch config that a dry run advises, and its plan under that config."""

import re

import pytest

from ...cluster.ranks import launcher_variables
from .test_rules import plan, text  # noqa: F401


@pytest.mark.parametrize(
    ("more", "gpus", "launch", "described"),
    [
        ("--model_size 1b --max_length 131072", "8xH100", "context_parallel dp_shard=2 cp=4", "split over 4 devices"),
        ("--model_size 3b --max_length 8192", "32xA100", "hsdp dp_replicate=4 dp_shard=8", "4 replicas of 8 shards"),
    ],
)
def test_the_advised_config_fits(more, gpus, launch, described, text, tmp_path, capsys, monkeypatch):  # noqa: F811
    more += f" --num_threads 1 --max_tokens 20B --plan_gpus {gpus}"
    advice = re.search(r"not fit. Use (.*?),.* takes (about \d+ GB)", plan(capsys, text, tmp_path / "o", more))
    name, *sizes = launch.split()
    flags = (f"--parallelism_config_{size.replace('=', '_size ')}" for size in sizes)
    assert advice[1] == f"accelerate launch --config_file accelerate_configs/{name}.yaml {' '.join(flags)}"
    for variable, value in launcher_variables(launch, 1, None).items():
        monkeypatch.setenv(variable, value)
    output = plan(capsys, text, tmp_path / "o", more)
    assert described in output and f"Memory: {advice[2]}" in output and "not fit" not in output


def test_fsdp2_over_several_machines_is_told_of_hsdp(text, tmp_path, capsys, monkeypatch):  # noqa: F811
    for variable, value in launcher_variables("fsdp2", 1, None).items():
        monkeypatch.setenv(variable, value)
    one, two = (
        plan(capsys, text, tmp_path / "o", f"--num_threads 1 --model_size 1b --plan_gpus {count}xH100")
        for count in (8, 16)
    )
    assert "hsdp.yaml" in two and "hsdp" not in one
