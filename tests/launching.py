"""Run recipes: in this process, or launched as a user would."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

ROOT = Path(__file__).parents[1]
SMALL = (
    "--model_size tiny --max_length 32 --vocab_size 420 --per_device_train_batch_size 4 --max_eval_samples 6 "
    "--eval_strategy no"
)


def flags(text_file, output_dir, more=""):
    return [
        *(["--train_file", str(text_file)] if text_file else []),
        "--output_dir",
        str(output_dir),
        *f"{SMALL} {more}".split(),
    ]


def run_recipe(name, words):
    """Returns the exit status."""
    with mock.patch.object(sys, "argv", [name, *map(str, words)]):
        try:
            importlib.import_module(f"hf_pretrain.recipes.{name}").main()
        except SystemExit as stop:
            return stop.code
    return 0


def parse_settings(kind, words):
    """The arguments of a new run, and their values."""
    from hf_pretrain.runner.launch import Launch
    from hf_pretrain.runner.settings.flags import parse_flags
    from hf_pretrain.runner.settings.resolve import Settings

    given = parse_flags(kind, words)
    settings = Settings(kind, given, None, Launch(kind, given).output_dir)
    return settings.args, settings.values


def command(script, words, processes=1, config="cpu2"):
    launcher = ["--config_file", str(ROOT / "accelerate_configs" / f"{config}.yaml")] if processes > 1 else []
    return [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        *launcher,
        "--num_processes",
        str(processes),
        str(ROOT / script),
        *map(str, words),
        *["--num_threads", "1"] * (script.startswith("recipes/") and processes == 1),
    ]


def launch(script, words, processes=1, env=None, config="cpu2"):
    with started(command(script, words, processes, config), env) as process:
        output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    return output


@contextlib.contextmanager
def started(words, env=None, output=subprocess.PIPE):
    process = subprocess.Popen(words, stdout=output, stderr=subprocess.STDOUT, text=True, env=os.environ | (env or {}))
    try:
        yield process
    finally:
        kill_tree(process)


def kill_tree(process):
    if process.poll() is not None:
        return
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)
    process.wait()


def wait_until(condition, process, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline and process.poll() is None, process.stdout and process.stdout.read()
        time.sleep(0.003)


def history(output_dir):
    path = Path(output_dir, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def final_weights(output_dir):
    return Path(output_dir, "model.safetensors").read_bytes()
