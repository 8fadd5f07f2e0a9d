"""A run on machines that can vanish. Each rank has a disk of its own, with its output_dir and its cache."""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import time

import xxhash

from ..cluster import ranks
from ..launching import final_weights, flags


def on_disk(disks, variables, pace):
    """In a rank. While the file `pace` exists, steps and writes take long enough for a fault to hit them."""
    from hf_pretrain.compat.deferred_writes import DeferredWrites
    from hf_pretrain.training.run import TrainingRun

    os.chdir(disk := disks[int(os.environ.get("RANK", 0)) % len(disks)])
    os.environ.update(variables, HF_PRETRAIN_CACHE=str(disk / "cache"))

    def slowed(method):
        return lambda *arguments: (time.sleep(0.1 * pace.exists()), method(*arguments))[1]

    TrainingRun.count_labels, DeferredWrites.write = slowed(TrainingRun.count_labels), slowed(DeferredWrites.write)


def wait_for(condition, job, seconds=120):
    """Returns False if the job ends first."""
    deadline = time.monotonic() + seconds
    while not condition():
        if not job.is_running():
            return bool(condition())
        assert time.monotonic() < deadline, job.output()
        time.sleep(0.005)
    return True


def steps_in(job, pattern):
    return [int(step) for step in re.findall(pattern, job.output())]


def trained(job):
    return max(steps_in(job, r" step (\d+)/"), default=0)


def saved(job):
    return max(steps_in(job, r"Saved \S*checkpoint-(\d+)"), default=0)


def uploaded(job):
    return max(steps_in(job, r"Uploaded checkpoint-(\d+)"), default=0)


def resumed(job):
    return max(steps_in(job, r"Resuming from \S*checkpoint-(\d+)"), default=0)


def is_whole(places):
    """Whether these folders together have a manifest and all its files. Each is a function that reads a file."""

    def contents(name):
        for read in places:
            with contextlib.suppress(FileNotFoundError):
                yield read(name)

    for content in contents("checkpoint.json"):
        with contextlib.suppress(ValueError, KeyError):
            files = json.loads(content)["files"]
            return all(files[name]["xxh3_128"] in map(xxhash.xxh3_128_hexdigest, contents(name)) for name in files)
    return False


class Spot:
    """`training` has the flags that the weights depend on, and `saving` the others."""

    def __init__(self, fs, proxy, text, root, recipe="bart", backend="single", steps=6, training="", saving=""):
        self.fs, self.proxy, self.text, self.root = fs, proxy, text, root
        self.recipe, self.backend, self.steps, self.training, self.saving = recipe, backend, steps, training, saving
        self.ranks, self.path = 1 if backend == "single" else 2, f"data/runs/{root.name}"
        self.url, self.pace = f"s3://{self.path}", root / "pace"
        self._jobs, self._mounts = [], []
        self.disks = self.new_disks(self.ranks)

    def new_disks(self, count):
        """They are small, so that a test can fill them."""
        disks = [self.root / f"disk-{len(self._mounts) + number}" for number in range(count)]
        for disk in disks:
            disk.mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "disk", disk], check=True)
            self._mounts.append(disk)
        return disks

    def words(self, folder, more):
        settings = f"--max_steps {self.steps} --max_length 24 --logging_steps 1 --dropout 0.1 --num_previews 0"
        return flags(self.text, folder, f"{settings} {self.training} {more}")

    def start(self, more="", disks=None, backend=None, count=None, **variables):
        words = self.words("out", f"--remote_dir {self.url} --save_steps 2 {self.saving} {more}")
        variables = {"AWS_ENDPOINT_URL": self.proxy.url} | variables
        before = functools.partial(on_disk, disks or self.disks, variables, self.pace)
        self._jobs.append(ranks.Job(self.recipe, words, backend or self.backend, count or self.ranks, "no", before))
        return self._jobs[-1]

    def run(self, *arguments, status=0, **named):
        return self.start(*arguments, **named).finish(180).check(status)

    def run_undisturbed(self, folder):
        words = self.words(folder, "--save_strategy no")
        ranks.run(self.recipe, words, self.backend, self.ranks, "no").check()
        return final_weights(folder)

    def lose(self, *disks):
        for disk in disks or self.disks:
            for folder in disk.iterdir():
                shutil.rmtree(folder)

    def weights(self):
        """The final model's, which must be the same on the first disk and at the remote."""
        assert self.read("model.safetensors") == final_weights(self.disks[0] / "out")
        return self.read("model.safetensors")

    def read(self, name):
        return self.fs.cat_file(f"{self.path}/{name}")

    def status(self):
        return json.loads((self.disks[0] / "out/status.json").read_text())

    def remote_files(self):
        return {
            name.removeprefix(f"{self.path}/"): one["ETag"]
            for name, one in self.fs.find(self.path, detail=True).items()
        }

    def remote_steps(self):
        """Of the whole checkpoints."""
        found = (re.fullmatch(r"checkpoint-(\d+)/checkpoint.json", name) for name in self.remote_files())
        steps = sorted(int(one[1]) for one in found if one)
        return [step for step in steps if is_whole([lambda name, step=step: self.read(f"checkpoint-{step}/{name}")])]

    def local_steps(self):
        """Of the checkpoints that are whole over all disks."""
        steps = sorted({int(one.name.split("-")[1]) for disk in self.disks for one in disk.glob("out/checkpoint-*")})

        def reader(folder):
            return lambda name: (folder / name).read_bytes()

        return [step for step in steps if is_whole([reader(disk / f"out/checkpoint-{step}") for disk in self.disks])]

    def close(self):
        for job in self._jobs:
            job.kill()
        while self._mounts:
            subprocess.run(["umount", "--lazy", self._mounts.pop()], check=True)
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm(self.path, recursive=True)
