"""Seeded random faults. `make stress` injects 100, and otherwise each kind comes once."""

import collections
import contextlib
import itertools
import os
import random
import signal
import time

from .jobs import resumed, saved, trained, uploaded, wait_for

FAULTS = int(os.environ.get("HF_PRETRAIN_FAULTS", 0))
SETUPS = [
    ("bart", "fsdp2_large"),
    ("accelerate_loop", "single"),
    ("bart", "ddp"),
    ("accelerate_loop", "fsdp2"),
    ("bart", "single"),
    ("accelerate_loop", "fsdp2_large"),
]
STEPS = 100


class Ordeal:
    """One run. Each fault returns whether it has hit a job that was still running."""

    def __init__(self, spot, chance):
        self.spot, self.chance, self.job = spot, chance, None
        self.local = self.remote = 0  # The newest steps that are known to be whole, and that must not be lost.
        self.expected = 0  # The next job must not resume from before this step.
        spot.pace.touch()

    def kill(self):
        """At any moment, also during the start."""
        self.start()
        time.sleep(self.chance.uniform(0, 3))
        return self.end()

    def kill_in_a_write(self):
        disk = self.chance.choice(self.spot.disks)
        is_hit = self.train() and wait_for((disk / "out/.staging").exists, self.job)
        time.sleep(self.chance.uniform(0, 0.2))
        return self.end() and is_hit

    def kill_in_an_upload(self):
        is_hit, requests = self.train(), self.spot.proxy.requests
        requests.clear()
        wanted = self.chance.choice(["PUT", "PUT", "DELETE"]), self.chance.randint(1, 8)
        is_hit &= wait_for(
            lambda: sum(one.startswith(wanted[0]) and "checkpoint-" in one for one in requests) >= wanted[1], self.job
        )
        return self.end() and is_hit

    def lose_a_disk(self):
        is_hit = self.train() and self.end()
        self.lose(self.chance.choice([self.spot.disks, [self.chance.choice(self.spot.disks)]]))
        return is_hit

    def fill_a_disk(self):
        if not self.train():
            return False
        ballast = self.chance.choice(self.spot.disks) / "ballast"
        with ballast.open("wb", buffering=0) as file, contextlib.suppress(OSError):
            free = os.statvfs(ballast)
            os.posix_fallocate(file.fileno(), 0, max(free.f_bavail * free.f_frsize - (40 << 20), 1))
            file.seek(0, os.SEEK_END)
            while self.job.is_running():
                with contextlib.suppress(OSError):
                    file.write(bytes(1 << 20))
                    continue
                time.sleep(0.01)
        ballast.unlink()
        result = self.job.finish(120)
        assert result.statuses[0] == 2 and all(result.statuses) and "error: The disk that" in result.output, result
        # Only rank 0 writes the metrics. If that fails first, the others see it vanish.
        assert "Traceback" not in result.output or "by peer" in result.output, result.output
        self.end()
        return True

    def take_the_server_away(self):
        return self.disturb("is_away", True)

    def slow_the_server(self):
        return self.disturb("delay", 0.3)

    def damage_the_remote(self):
        """An older checkpoint must be left, since a run with none needs a person."""
        spot = self.spot
        if not (self.train() and wait_for(lambda: uploaded(self.job) > 6, self.job) and self.end()):
            return False
        if len(steps := spot.remote_steps()) < 2:
            return False
        name = self.chance.choice(
            sorted(one for one in spot.remote_files() if one.startswith(f"checkpoint-{steps[-1]}/"))
        )
        content, path = spot.read(name), f"{spot.path}/{name}"
        middle = len(content) // 2
        damaged = self.chance.choice([None, content[:middle], content[:middle] + b"\xff" + content[middle + 1 :]])
        spot.fs.rm_file(path) if damaged in (None, content) else spot.fs.pipe_file(path, damaged)
        self.remote = steps[-2]
        self.lose(spot.disks)
        return True

    def start_a_second_job(self):
        if not self.train():
            return False
        second = self.spot.start(disks=self.spot.new_disks(self.spot.ranks))
        result = second.finish(120)
        if not self.job.is_running():
            return False
        assert f"(process {self.job.processes[0].pid}," in result.check(2)
        return True

    def freeze_until_a_second_job_runs(self):
        """As a machine that is cut off for a while."""
        if not self.train():
            return False
        first, spot = self.job, self.spot
        self.signal(signal.SIGSTOP)
        self.remote = max(self.remote, uploaded(first))
        self.job, self.local, self.expected, spot.disks = None, 0, self.remote, spot.new_disks(spot.ranks)
        self.train()
        self.signal(signal.SIGCONT, first)
        assert "has taken over" in first.finish(120).check(2)
        return True

    def start(self):
        self.job = self.job or self.spot.start()

    def train(self):
        self.start()
        target = (wait_for(lambda: trained(self.job), self.job) and trained(self.job)) + self.chance.randint(0, 4)
        return wait_for(lambda: trained(self.job) >= target, self.job) and trained(self.job) < self.spot.steps - 20

    def disturb(self, setting, value):
        if not self.train():
            return False
        before, step = getattr(self.spot.proxy, setting), trained(self.job)
        setattr(self.spot.proxy, setting, value)
        assert wait_for(lambda: trained(self.job) >= step + 14, self.job, seconds=30), self.job.output()
        held = max(len(list(disk.glob("out/checkpoint-*"))) for disk in self.spot.disks)
        assert held <= 2 + 2 + 2 + (step + 20) // 25 and self.spot.status()["remote"]["steps_behind"] > 0
        if self.chance.random() < 0.3:
            self.end()
        setattr(self.spot.proxy, setting, before)
        return True

    def signal(self, number, job=None):
        for process in (job or self.job).processes:
            os.kill(process.pid, number)

    def lose(self, disks):
        self.spot.lose(*disks)
        self.local, self.expected = 0, self.remote

    def end(self):
        """Kill the job, and check that nothing whole is gone."""
        job, spot, self.job = self.job, self.spot, None
        was_running = job.is_running()
        job.kill()
        assert was_running or set(job.finish().statuses) == {0} or "is full" in job.output(), job.output()
        assert resumed(job) >= self.expected or not trained(job), job.output()
        local, remote = (max(steps, default=0) for steps in (spot.local_steps(), spot.remote_steps()))
        assert remote >= max(self.remote, uploaded(job)) and max(local, remote) >= max(self.local, saved(job))
        self.local, self.remote, self.expected = local, remote, max(local, remote)
        return was_running

    def finish(self):
        self.spot.pace.unlink()
        self.start()
        self.job.finish(300).check()
        self.end()
        assert self.spot.remote_steps()[-1] == self.spot.steps and self.spot.status()["status"] == "finished"


KINDS = (
    "kill kill_in_a_write kill_in_an_upload lose_a_disk damage_the_remote fill_a_disk take_the_server_away "
    "slow_the_server start_a_second_job freeze_until_a_second_job_runs"
).split()


def test_every_run_ends_with_the_weights_of_one_that_was_left_alone(new_spot, left_alone):
    chance, hits = random.Random(int(os.environ.get("HF_PRETRAIN_SEED", 0))), collections.Counter()
    due = chance.sample(KINDS * (FAULTS // len(KINDS) or 1), FAULTS or len(KINDS))
    for number, setup in enumerate(itertools.cycle(SETUPS if FAULTS else SETUPS[1:3]), 1):
        limit = 1 + (due[0] == "damage_the_remote" or chance.random() < 0.5)
        spot = new_spot(*setup, STEPS, saving=f"--save_total_limit {limit} --keep_every 25")
        ordeal, before = Ordeal(spot, chance), hits.total()
        while due and hits.total() < before + 6 and getattr(ordeal, due[0])():
            hits[due.pop(0)] += 1
        ordeal.finish()
        assert spot.weights() == left_alone(spot)
        print(f"Run {number}, {' under '.join(setup)}: {hits.total() - before} faults, and the same weights.")
        spot.close()
        if not due:
            break
        assert number < 3 * (FAULTS or len(KINDS)), f"{due[0]} never hits"
    print(f"{hits.total()} faults: {dict(hits)}")
