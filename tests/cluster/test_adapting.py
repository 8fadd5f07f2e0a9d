"""The commands of docs/continued-pretraining.md, on the model that they name, for a few short steps."""

import re
import shlex

import pytest
import transformers as tf

from hf_pretrain.cli import main

from ..launching import ROOT
from ..parts import documents, from_hub, write_jsonl
from ..test_docs import blocks
from .ranks import run
from .runs import read

PAGE = ROOT / "docs/continued-pretraining.md"
SMALL = "--max_length 16 --per_device_train_batch_size 1 --max_eval_samples 1 --eval_strategy no --num_previews 0"


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*"))


@pytest.mark.slow
def test_the_page_runs(tmp_path, monkeypatch, capsys):
    from_hub(tf.AutoTokenizer, "HuggingFaceTB/SmolLM2-135M")
    monkeypatch.chdir(tmp_path)
    for name, english in (("zh", False), ("en", True)):
        write_jsonl(tmp_path / f"{name}.jsonl", [text for text in documents(90) if text.isascii() == english])
    (tmp_path / "stages.yaml").write_text(*blocks(PAGE, "yaml"))

    for line in "".join(blocks(PAGE, "bash")).replace("\\\n", "").splitlines():
        if line.startswith("hf-pretrain"):
            main(shlex.split(line)[1:])
            assert re.search("长江是中国.+", capsys.readouterr().out)
            continue
        length = "--max_steps 5 --save_strategy no" if "stages" in line else "--max_steps 1"
        run("causal_lm", [*f"{SMALL} {length}".split(), *shlex.split(line)[3:]]).check()

    start = read(tmp_path / "start/eval_results.json")
    assert start["eval_en_bits_per_byte"] > 0 < start["eval_zh_bits_per_byte"]
    assert "Bits per byte before" in (tmp_path / "adapted/README.md").read_text()
    assert "## Stages" in (tmp_path / "staged/README.md").read_text()
    assert size(tmp_path / "lora/checkpoint-1") < size(tmp_path / "adapted/checkpoint-1") / 20
    assert len(tf.AutoTokenizer.from_pretrained(tmp_path / "lora")) > 49152
