"""The real launcher, with nothing forked."""

import contextlib

import pytest

from ..launching import ROOT, command, started
from .ranks import config_file, free_port
from .runs import assert_identical, copy_halfway, words


@pytest.mark.parametrize("backend", ["fsdp2", "zero3"])
def test_it_gives_what_the_forked_ranks_give(backend, finished, text, tmp_path):
    arguments = ["--main_process_port", "0", ROOT / "tests/cluster/as_gpus.py", ROOT / "recipes/bart.py"]
    launcher = command("", [], 2, config_file(backend).stem)[:-1]
    with started([*launcher, *arguments, *words(text, tmp_path)], {"DS_ACCELERATOR": "cpu"}) as process:
        output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert_identical(tmp_path, finished("bart", backend))


def on_two_machines(text, folder, caches):
    launcher = [*command("", [], 2, "multi_node")[:-1], "--main_process_ip", "127.0.0.1"]
    launcher += ["--main_process_port", str(free_port())]
    with contextlib.ExitStack() as stack:
        machines = []
        for number in range(2):
            own = [*launcher, "--machine_rank", str(number), ROOT / "recipes/bart.py", *words(text, folder)]
            log = stack.enter_context((caches / f"{number}.log").open("w"))
            machines.append(stack.enter_context(started(own, {"HF_PRETRAIN_CACHE": str(caches / str(number))}, log)))
        statuses = [machine.wait(600) for machine in machines]
    outputs = [(caches / f"{number}.log").read_text() for number in range(2)]
    assert statuses == [0, 0], outputs
    return outputs


def test_two_machines_with_their_own_caches_train_one_job_and_resume_it(finished, text, tmp_path):
    outputs = on_two_machines(text, tmp_path / "whole", tmp_path)
    assert all("Preparing" in output for output in outputs) and "a step, 2 processes." in outputs[0]
    assert_identical(tmp_path / "whole", finished("bart", "ddp"))
    assert "Resuming" in on_two_machines(text, copy_halfway(tmp_path / "whole", tmp_path / "cut"), tmp_path)[0]
    assert_identical(tmp_path / "cut", tmp_path / "whole")
