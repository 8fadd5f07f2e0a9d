"""The walk-through, command by command, with a short run in place of its long one."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from ..hub.test_hub import hub  # noqa: F401
from ..launching import ROOT, started, wait_until
from ..parts import distinct_documents, write_jsonl

BLOCKS = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
ENGLISH, CHINESE = (BLOCKS.findall((ROOT / f"docs/walkthrough{one}.md").read_text("utf-8")) for one in ("", ".zh"))


def test_both_languages_have_the_same_commands():
    assert ENGLISH == CHINESE


def output_of(line):
    program, *words = shlex.split(line.replace("--max_tokens 2M", "--max_tokens 30k"), comments=True)
    with started([Path(sys.executable).with_name(program), *words]) as process:
        if stops := line.endswith("# Ctrl-C"):
            wait_until(
                lambda: Path("run/train.log").exists() and b"eval_loss" in Path("run/train.log").read_bytes(), process
            )
            os.kill(process.pid, signal.SIGINT)
        output = process.communicate(timeout=400)[0]
    assert process.returncode == 75 * stops, output
    return output


def test_its_commands_print_what_it_shows(hub, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    write_jsonl(tmp_path / "texts/a.jsonl", distinct_documents(200))
    write_jsonl(tmp_path / "other.jsonl", distinct_documents(10, seed=1))
    outputs = []
    for language, block in ENGLISH:
        if language == "bash":
            outputs.append(output := "".join(map(output_of, block.splitlines())))
        elif language == "python":
            assert "长江是中国" in subprocess.check_output([sys.executable, "-c", block], text=True)
        else:
            for line in block.splitlines():  # Any number may differ, and "..." stands for anything.
                parts = (re.split(r"\s*\d[\d,.:]*M?\s*", part.strip()) for part in line.split("..."))
                assert re.search(".*".join(r"[\d,.:M\s]+".join(map(re.escape, part)) for part in parts), output), line
    assert "me/my-first-model" in "".join(outputs) and "长江是中国" in outputs[-1]
    assert (tmp_path / "curves.png").exists()
    assert hub.files["model.safetensors"] == (tmp_path / "run/model.safetensors").read_bytes()
