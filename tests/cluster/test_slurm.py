"""`slurm.sbatch` under a real SLURM of one node, in a network namespace that nothing else can reach."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ..launching import ROOT, history, started
from .ranks import missing
from .runs import assert_identical, read, train, words

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={0}
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=localhost Default=YES State=UP
"""
# Without the second address, no name resolves.
START = """ip link set lo up && ip addr add 127.0.0.2/8 dev lo && hostname localhost || exit
slurmctld -D & slurmd -D & wait"""


class Cluster:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process

    def __call__(self, *command, check=True):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = os.environ | {"SLURM_CONF": str(self.folder / "slurm.conf"), "PATH": path}
        inside = ["nsenter", f"--target={self.process.pid}", "--net", "--uts", *map(str, command)]
        return subprocess.run(
            inside, env=variables, cwd=self.folder, capture_output=True, text=True, check=check
        ).stdout

    def submit(self, *arguments):
        """The script as it is shipped, but for the size of the job."""
        script = re.sub("#SBATCH --gpus.*\n", "", (ROOT / "accelerate_configs/slurm.sbatch").read_text())
        (self.folder / "slurm.sbatch").write_text(script)
        return self(
            "sbatch", "--parsable", "--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=2", "slurm.sbatch", *arguments
        ).strip()

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", number)))

    def wait(self, number, condition):
        deadline = time.monotonic() + 400
        while not condition(job := self.job(number)):
            assert time.monotonic() < deadline and job["JobState"] not in ("FAILED", "COMPLETED"), self.log(number)
            if job["JobState"] == "PENDING" and job["Reason"] == "BeginTime":  # A requeued job is held for two minutes.
                time.sleep(3)  # In the second of the requeue, slurmd would refuse it: "Job credential revoked".
                self("scontrol", "update", f"JobId={number}", "StartTime=now", check=False)
            time.sleep(0.2)
        return job

    def log(self, number):
        return (self.folder / f"slurm-{number}.out").read_text()

    def ranks(self, folder):
        found = psutil.process_iter(["name", "cmdline"])
        return [one for one in found if one.info["name"] == "python" and str(folder) in (one.info["cmdline"] or [])]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter"])):
        missing("SLURM or iproute2 is not installed")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--uts", "true"]).returncode:
        missing("a private network namespace needs root")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder))
    daemons, variables = ["unshare", "--net", "--uts", "bash", "-c", START], {"SLURM_CONF": str(folder / "slurm.conf")}
    with (folder / "daemons.log").open("w") as log, started(daemons, variables, log) as process:
        cluster, deadline = Cluster(folder, process), time.monotonic() + 60
        while not (folder / "slurmd.pid").exists() or "idle" not in cluster("sinfo", check=False):
            assert time.monotonic() < deadline, (folder / "daemons.log").read_text()
            time.sleep(0.2)
        yield cluster
        cluster("scancel", "--user=root", "--signal=KILL", "--full", check=False)


def test_a_signalled_job_requeues_itself_and_ends_as_if_left_alone(slurm, text, tmp_path):
    more = "--max_steps 60 --save_steps 1000 --eval_strategy no --dropout 0.1 --dataloader_num_workers 1"
    train(text, tmp_path / "whole", "bart", "ddp", more=more, precision="no").check()
    number = slurm.submit("-m", "hf_pretrain.recipes.bart", *words(text, out := tmp_path / "out", more=more))

    slurm.wait(number, lambda _: len(slurm.ranks(out)) == 2)
    slurm("scancel", "--signal=USR1", number)  # Python is still importing.
    slurm.wait(number, lambda job: job["Restarts"] == "1" and history(out))
    slurm("scancel", "--signal=USR1", number)
    job = slurm.wait(number, lambda job: job["JobState"] == "COMPLETED")

    assert job["Restarts"] == "2" and re.search("Stopping after step.*Resuming from", slurm.log(number), re.DOTALL)
    assert read(out / "status.json") == {"status": "finished"}
    assert_identical(out, tmp_path / "whole")


def test_the_job_ends_when_one_rank_crashes(slurm, tmp_path):
    """The other rank is in a wait that would never end by itself, as in an NCCL collective."""
    crash = "import os, time; print('cores', os.environ['SRUN_CPUS_PER_TASK'], flush=True); "
    crash += "time.sleep(3600) if os.environ['RANK'] == '0' else 1 / 0"
    number = slurm.submit("-c", crash)
    assert slurm.wait(number, lambda job: job["JobState"] == "FAILED")["Restarts"] == "0"
    assert "ZeroDivisionError" in slurm.log(number) and "cores 2" in slurm.log(number)
