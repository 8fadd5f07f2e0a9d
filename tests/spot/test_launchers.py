"""The real launcher, with the commands of `docs/spot.md`."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from ..cluster.ranks import free_port
from ..launching import ROOT, command, flags, kill_tree, started, wait_until


@contextlib.contextmanager
def on_two_machines(spot):
    launcher = [*command("", [], 2, "fsdp2_large")[:-1], "--num_machines", "2", "--main_process_ip", "127.0.0.1"]
    launcher += ["--main_process_port", str(free_port()), "--mixed_precision", "no"]
    script = [ROOT / "tests/cluster/as_gpus.py", ROOT / "recipes/bart.py"]
    with contextlib.ExitStack() as stack:
        machines = []
        for number, disk in enumerate(spot.disks):
            words = spot.words(disk / "out", f"--remote_dir {spot.url} --save_steps 5")
            log = stack.enter_context((spot.root / f"{number}.log").open("w"))
            own = [*launcher, "--machine_rank", str(number), *script, *words]
            machines.append(stack.enter_context(started(own, {"HF_PRETRAIN_CACHE": str(disk / "cache")}, log)))
        yield machines


def test_two_machines_that_are_killed_and_lose_their_disks_end_with_the_same_weights(new_spot, left_alone):
    spot = new_spot(backend="fsdp2_large", steps=25)
    log = spot.root / "0.log"
    with on_two_machines(spot) as machines:
        wait_until(lambda: "Uploaded checkpoint-" in log.read_text(), machines[0])
        for machine in machines:
            kill_tree(machine)
    shards = [{path.name[:11] for path in disk.glob("out/checkpoint-*/shards/shard-*")} for disk in spot.disks]
    assert shards == [{"shard-00001"}, {"shard-00002"}] and "model.safetensors" not in spot.remote_files()
    for disk in spot.disks:
        for folder in disk.iterdir():
            shutil.rmtree(folder)
    with on_two_machines(spot) as machines:
        assert [machine.wait(300) for machine in machines] == [0, 0], log.read_text()
    assert "Resuming from" in log.read_text() and "FSDP2" in log.read_text()
    assert spot.weights() == left_alone(spot)


def test_one_ctrl_c_in_a_step_of_20_seconds_saves_under_one_process_and_two(text_file, tmp_path):
    def interrupt(processes):
        folder = tmp_path / str(processes)
        words = command("tests/spot/slow_step.py", flags(text_file, folder, "--max_steps 100"), processes)
        with (tmp_path / f"{processes}.log").open("w") as log:
            launcher = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
        try:
            wait_until((folder / "in-step-2").exists, launcher)
            os.killpg(launcher.pid, signal.SIGINT)  # As a terminal does.
            launcher.wait(120)
        finally:
            kill_tree(launcher)
        return [path.name for path in folder.glob("checkpoint-*")], json.loads((folder / "status.json").read_text())

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(interrupt, (1, 2))) == [(["checkpoint-2"], {"status": "stopped", "reason": "SIGINT"})] * 2
