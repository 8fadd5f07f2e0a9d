"""The benchmark of `make gpu`, on the CPU."""

import subprocess
import sys
import time
import types

import psutil
import pytest
import torch

from benchmarks import gpu
from benchmarks.bench import in_new_process

from ..launching import ROOT


def test_every_contender_does_the_same_work_and_is_reported():
    words = [sys.executable, "-m", "benchmarks.gpu", "--small", "--peak_tflops", "0.1", "--seconds", "1800"]
    run = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    rows = [line.strip("| ").split(" | ") for line in run.stdout.splitlines() if line.startswith("| Small")]
    assert "### CPU" in run.stdout and len(rows) == 8
    for model in (rows[:4], rows[4:]):
        _, names, speeds, ratios, memories, mfus, losses = zip(*model, strict=True)
        assert [name.partition(" (Liger")[0] for name in names] == [
            "Stock",
            "Stock, compiled",
            "Ours",
            "Ours, compiled",
        ]
        assert "Liger" in names[1], "the table says why Liger was not used"
        speeds = [float(speed.replace(",", "")) for speed in speeds]
        assert list(map(float, ratios)) == pytest.approx([speed / speeds[0] for speed in speeds], rel=0.02, abs=0.01)
        assert all(float(memory) > 0.1 for memory in memories) and all(mfu.endswith("%") for mfu in mfus)
        assert list(map(float, losses)) == pytest.approx([float(losses[0])] * 4, abs=2e-4)


def test_the_full_models_have_the_sizes_of_their_names():
    with torch.device("meta"):
        assert [round(gpu.make_model(one).num_parameters() / 1e6) for one in gpu.FULL] == [139, 124]


def test_liger_is_used_where_it_applies():
    pytest.importorskip("liger_kernel")
    used = [[one.name for one in gpu.contenders(workload, on_gpu=True) if one.liger] for workload in gpu.FULL]
    assert used == [[], ["Stock, compiled, Liger", "Stock, Liger"]]


def test_a_process_that_overruns_is_ended():
    def workers():
        return {child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())}

    before = workers()
    with pytest.raises(TimeoutError):
        in_new_process(time.sleep, 3600, seconds=0.5)
    assert workers() <= before


def test_rows_that_use_all_their_time_keep_to_the_deadline(monkeypatch):
    now, limits = 0.0, {}

    def overrun(function, workload, contender, *others, seconds, start):
        nonlocal now
        now += seconds
        limits[workload, contender] = seconds
        raise TimeoutError

    monkeypatch.setattr(gpu, "in_new_process", overrun)
    monkeypatch.setattr(gpu, "time", types.SimpleNamespace(monotonic=lambda: now))
    jobs = [(workload, one) for workload in gpu.FULL for one in gpu.contenders(workload, on_gpu=True)]
    results = gpu.measure_all(jobs, deadline=400, on_gpu=True)
    assert now == pytest.approx(400) and min(limits.values()) > 20
    for (_, contender), result in results.items():
        assert result.startswith("no time" if contender.extra else "stopped after")
