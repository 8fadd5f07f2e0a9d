"""Kill runs at random moments, saves included. `make stress` sends 50 kills to each kind of loop."""

import glob
import json
import os
import random
import signal
import subprocess
import time

import accelerate
import pytest

from hf_pretrain import latest_checkpoint

from ..cluster import ranks
from ..launching import command, final_weights, flags, history, launch, run_recipe, started, wait_until
from ..spot.jobs import wait_for

KILLS = int(os.environ.get("HF_PRETRAIN_KILLS", 0))
CASES = [(script, processes) for script in ("bart", "accelerate_loop") for processes in (1, 2)]


def course(folder):
    """Each step's tokens and loss, which a lost or repeated sample would change."""
    return [
        (line["step"], line["tokens_seen"], line["loss"] if "loss_median" in line else 0)
        for line in history(folder)
        if "loss" in line
    ]


def last_step(folder):
    return max((int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*")), default=0)


def wait_for_training(job, folder, launched, step, in_a_save):
    log, staging = folder / "metrics.jsonl", folder / ".staging"
    assert wait_for(lambda: log.exists() and log.stat().st_mtime > launched, job), job.output()
    assert wait_for(lambda: len(course(folder)) >= step, job), job.output()
    if in_a_save:
        assert wait_for(lambda: glob.glob("*", root_dir=staging), job), job.output()


@pytest.mark.skipif(not KILLS, reason="make stress runs it")
@pytest.mark.parametrize(("script", "processes"), CASES)
def test_a_killed_run_ends_with_the_same_weights(script, processes, text_file, tmp_path):
    kills, chance = KILLS // 2, random.Random(processes)
    steps = 5 * kills + 2
    settings = f"--max_steps {steps} --save_steps 2 --save_total_limit 1 --logging_steps 1"
    settings += " --dropout 0.1 --dataloader_num_workers 1"
    whole, killed = (flags(text_file, tmp_path / name, settings) for name in ("whole", "killed"))
    backend = "cpu2" if processes > 1 else "single"
    ranks.run(script, whole, backend).check()

    folder, in_saves = tmp_path / "killed", 0
    for kill in range(kills):
        before, launched = last_step(folder), time.time()
        job = ranks.Job(script, killed, backend)
        try:
            wait_for_training(job, folder, launched, before + chance.randint(0, 3), in_a_save=kill % 2)
            time.sleep(chance.uniform(0, 0.04))
        finally:
            job.kill()
        in_saves += (folder / ".staging").exists()
        assert not last_step(folder) or latest_checkpoint(folder).endswith(f"-{last_step(folder)}")
    launch(f"recipes/{script}.py", killed, processes)

    print(f"\n{script} on {processes} process(es): {kills} kills, {in_saves} of them left a save unfinished")
    assert final_weights(folder) == final_weights(tmp_path / "whole")
    assert course(folder) == course(tmp_path / "whole") and len(course(folder)) == steps


@pytest.mark.skipif(accelerate.__version__.startswith("1.15."), reason="this launcher passes no signal on")
def test_sigterm_to_the_launcher_saves_although_it_reaches_the_workers_too(text_file, tmp_path):
    words = flags(text_file, tmp_path, "--max_steps 100000 --logging_steps 1 --dataloader_num_workers 2")
    with started(command("recipes/bart.py", words), output=subprocess.DEVNULL) as process:
        wait_until(lambda: history(tmp_path), process)
        assert run_recipe("bart", words) == 2  # Meanwhile, a second run on the folder is refused.
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) != 0
    assert latest_checkpoint(tmp_path).endswith(f"-{history(tmp_path)[-1]['step']}")
    assert json.loads((tmp_path / "status.json").read_text()) == {"status": "stopped", "reason": "SIGTERM"}
