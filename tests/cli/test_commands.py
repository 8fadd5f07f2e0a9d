import subprocess
import sys

import numpy as np
import pytest
from transformers import AutoTokenizer

from hf_pretrain.cli import OBJECTIVES, main

from ..parts import CHINESE


def run(capsys, *words):
    main(list(map(str, words)))
    return capsys.readouterr().out


@pytest.mark.parametrize("kind", ["bpe", "wordpiece"])
def test_tokenizer_then_prepare_then_inspect(kind, text_file, tmp_path, capsys):
    for name in ("one", "two"):
        run(capsys, "tokenizer", text_file, "--output", tmp_path / name, "--kind", kind, "--vocab_size", 400)
    assert (tmp_path / "one/tokenizer.json").read_bytes() == (tmp_path / "two/tokenizer.json").read_bytes()
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "one")
    assert tokenizer.decode(tokenizer(CHINESE[0]).input_ids, skip_special_tokens=True).replace(" ", "") == CHINESE[0]
    assert "240 documents" in run(
        capsys, "prepare", text_file, "--tokenizer", tmp_path / "one", "--output", tmp_path / "corpus"
    )
    output = run(capsys, "inspect", tmp_path / "corpus")
    assert (
        "Documents:      240" in output
        and "0.00%" in output
        and "█" in output
        and any(one in output for one in CHINESE)
    )


def test_inspect_reads_a_bare_file(corpus, tmp_path, capsys):
    np.array([1, *corpus[0][:3]], "<i4").tofile(tmp_path / "a.bin")
    assert "25.00% of 4" in run(
        capsys, "inspect", tmp_path / "a.bin", "--dtype", "int32", "--tokenizer", corpus.path / "tokenizer"
    )


def test_preview_shows_every_objective_with_its_masks_lit(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    output = run(capsys, "preview", "".join(CHINESE) + "\x1b[2J", "--objective", "all")
    assert set(OBJECTIVES) <= set(output.splitlines()) and "\x1b[2J" not in output
    assert "m[MASK]\x1b[0m" in output and "m<extra_id_0>\x1b[0m" in output


@pytest.mark.parametrize(
    "words",
    [
        "inspect nowhere",
        "report nowhere",
        "push nowhere a/b",
        "preview missing.txt",
        "prepare --tokenizer a --output b",
    ],
)
def test_a_mistake_is_one_line(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert capsys.readouterr().err.count("\n") == 1


def test_env(capsys):
    assert "- transformers: 5." in run(capsys, "env")


def test_importing_and_asking_for_help_load_nothing_heavy():
    script = "import sys, hf_pretrain.cli as cli; cli.build_parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "argparse" in loaded and not {"numpy", "torch", "transformers", "numba"} & set(loaded)
