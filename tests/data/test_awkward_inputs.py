"""Corpora as people really have them: half unpacked, oddly named, or in another tool's layout."""

import gzip
import json
import os
import random
import resource

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import hf_pretrain as hp
from hf_pretrain.cli import main
from hf_pretrain.runner.sources import _choose_names
from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.reading.records import ReadOptions

from ..launching import flags, run_recipe
from ..parts import distinct_documents, make_tokenizer, write_jsonl
from ..text.reading.test_documents import zstd
from .streaming.test_sources import prepared, streamed, text_source

TOKENIZER = make_tokenizer("wordpiece")


@pytest.fixture(scope="module")
def saved_tokenizer(tmp_path_factory):
    TOKENIZER.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.mark.parametrize("kept", [0.01, 0.7])
def test_a_half_unpacked_file_does_not_hide_its_packed_copy(kept, tmp_path):
    lines = [b"line %d of the ferry's log\n" % number for number in range(70_000)]
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"".join(lines), 1))
    (tmp_path / "a.txt").write_bytes(b"".join(lines[: int(kept * len(lines))]))
    with pytest.raises(hp.InputError, match="a.txt and a.txt.gz begin alike, and then differ"):
        Documents(tmp_path)
    (tmp_path / "a.txt").write_bytes(b"".join(lines))
    assert Documents(tmp_path).files == [tmp_path / "a.txt"]


@pytest.mark.parametrize("more", ["", "--streaming"])
def test_a_name_in_gbk_or_with_escape_codes(more, tmp_path, capfd):
    (folder := tmp_path / "texts").mkdir()
    write_jsonl(folder / os.fsdecode("语料".encode("gbk") + b"\x1b[31m.txt"), distinct_documents(60))
    assert run_recipe("causal_lm", flags(folder, tmp_path / "run", f"--max_steps 1 {more}")) == 0
    shown = capfd.readouterr().out + "".join(
        (tmp_path / "run" / name).read_text() for name in ("train.log", "README.md")
    )
    assert "\x1b" not in shown and r"\udcd3\udcef\udcc1\udccf\x1b[31m.txt as jsonl" in shown


def test_an_error_shows_no_escape_codes(tmp_path, saved_tokenizer, capsys):
    with pytest.raises(SystemExit):
        main(["prepare", f"{tmp_path}/\x1b[2Ja.txt", "--tokenizer", str(saved_tokenizer), "--output", str(tmp_path)])
    assert r"\x1b[2Ja.txt does not exist" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "kind"), [("shard.00000.mds.zstd", "MDS"), ("chunk-0-0.bin", "litdata")])
def test_a_loaders_shards_are_refused_by_name(name, kind, tmp_path):
    (tmp_path / "index.json").write_text(json.dumps({"shards": [{"text": "not the data"}]}))
    (tmp_path / name).write_bytes(np.arange(5, 300, dtype="<u2").tobytes())
    for read in (Documents, lambda path: hp.TokenCorpus(path, "uint16")):
        for path in (tmp_path, tmp_path / name):
            with pytest.raises(hp.InputError, match=kind):
                read(path)


def test_every_file_of_source_code_is_a_document(tmp_path):
    names = ["Makefile", "eval_routes.py", "tests/test_harbour.py", "train.py"]
    (tmp_path / "tests").mkdir()
    for name in names:
        (tmp_path / name).write_text(f"# {name}\nprint(1)\n")
    (tmp_path / "logo.png").write_bytes(b"\x89PNG\0\0")
    wanted, options = [f"# {name}\nprint(1)" for name in names], ReadOptions(document_unit="file", file_format="text")
    assert list(Documents(tmp_path, options)) == wanted
    assert list(Documents(tmp_path / "**/*.py", ReadOptions(document_unit="file"))) == wanted[1:]
    with pytest.raises(hp.InputError, match="--file_format text --document_unit file"):
        Documents(tmp_path)


@pytest.mark.parametrize("content", ['<doc id="1">\n{}\n</doc>\n', '{{"id": "1", "text": "{}"}}\n'])
def test_wikiextractors_escapes_are_undone(content, tmp_path):
    (tmp_path / "wiki_00").write_text(content.format("AT&amp;T: 1 &lt; 2, &amp;lt; and &copy"))
    assert list(Documents(tmp_path)) == ["AT&T: 1 < 2, &lt; and &copy"]
    assert Documents(tmp_path).signature()[-1][-1] == "unescaped"  # A corpus that has the escapes is not reused.


def test_a_parquet_file_that_unpacks_beyond_all_reason_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.text.reading.tables._MOST_UNPACKED", 1 << 20)
    table = pa.table({"text": ["a" * 2_000_000] * 4})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", use_dictionary=False)
    monkeypatch.delattr(pyarrow.parquet.ParquetFile, "iter_batches")
    with pytest.raises(hp.InputError, match="unpack to 8,000,.*limits are 32,000,000 characters"):
        list(Documents(tmp_path))


def repeated(text, rows):
    return pa.table({"text": pa.DictionaryArray.from_arrays([0] * rows, [text])})


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (repeated("a b " * 250_000, 20_000), {}),
        (repeated("a b " * 250_000, 2000), {"row_group_size": 10}),
        (repeated(random.Random(0).randbytes(2_000_000).hex(), 20_000), {}),  # It does not pack at all.
    ],
    ids=range(3),
)
def test_a_text_that_a_dictionary_repeats_without_end_is_refused_before_any_is_used(table, options, tmp_path):
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", store_schema=False, **options)
    with pytest.raises(hp.InputError, match="a.parquet has .* bytes that unpack to"):
        next(iter(Documents(tmp_path)))


BOMBS = {
    "rows.parquet": (None, "empty"),
    "lines.txt.zst": (b"\n" * 1_000_000, "empty"),
    "block.md.zst": (b"a\n" + b"\n" * 1_000_000, "empty"),
    "rows.jsonl.zst": (b'{"text": ""}\n' * 100_000, "empty"),
    "text.txt.zst": ((b"a b " * 100 + b"\n") * 5000, "repeats the same text"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_few_bytes_that_unpack_without_end_are_refused_prepared_or_streamed(name, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.text.reading.records._MOST_EMPTY", 1000)
    monkeypatch.setattr("hf_pretrain.text.reading.documents.MAX_DOCUMENT_CHARS", 1000)
    content, message = BOMBS[name]
    if content is None:
        pyarrow.parquet.write_table(repeated("", 100_000), tmp_path / name)
    else:
        (tmp_path / name).write_bytes(zstd(content))
    for read in (lambda path: prepared(path, tmp_path / "corpus"), lambda path: streamed(text_source(path))):
        with pytest.raises(hp.InputError, match=f"{name}.*{message}"):
            read(tmp_path / name)


@pytest.mark.parametrize("more", ["", "--streaming"])
def test_many_empty_files_get_one_warning_in_a_run(more, tmp_path):
    (folder := tmp_path / "texts").mkdir()
    write_jsonl(folder / "a.jsonl", distinct_documents(60))
    for number in range(200):
        (folder / f"{number}.txt").touch()
    (folder / "b.csv").write_text("id,text\n")
    assert run_recipe("causal_lm", flags(folder, tmp_path / "run", f"--max_steps 1 {more}")) == 0
    assert (tmp_path / "run/train.log").read_text().count("holds no text") == 1


def test_many_files_of_one_stem_are_numbered():
    names = _choose_names([f"{number}/a.txt" for number in range(1024)], record := {}, {"a_3"})
    assert names == ["a", "a_2", *(f"a_{number}" for number in range(4, 1026))]
    assert _choose_names(["new/a.txt", "1/a.txt"], record, set()) == ["a", "a_2"]


def test_a_kill_at_the_end_of_prepare_leaves_no_scratch_files(text_file, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pathlib.Path.rename", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        hp.prepare(text_file, tmp_path, TOKENIZER, deduplicate=True)
    assert (tmp_path / "manifest.json").exists() and (tmp_path / ".preparing").exists()
    hp.prepare(text_file, tmp_path, TOKENIZER, deduplicate=True)
    assert [path.name for path in tmp_path.glob(".*")] == [".lock"]


@pytest.mark.parametrize(("value", "message"), [(0, "zeros in a row"), (60_000, "holds the id 60,000")])
def test_a_bad_end_of_a_token_file_is_named(value, message, saved_tokenizer, tmp_path, capsys):
    np.array([111, 112] * 50_000 + [value] * 20_000, "<u2").tofile(tmp_path / "train.bin")
    more = f"--dtype uint16 --tokenizer_name {saved_tokenizer}"
    assert run_recipe("causal_lm", flags(tmp_path / "train.bin", tmp_path / "run", more)) == 2
    assert "train.bin" in (error := capsys.readouterr().err) and message in error


def test_an_id_that_the_sample_missed_is_named_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.corpus.token_corpus._BLOCK", 1)
    np.save(tmp_path / "a.npy", np.array([111, 60_000, *[111] * 1000], "<u2"))
    windows = hp.MemmapDataset(tmp_path / "a.npy", 16, tokenizer=TOKENIZER)
    with pytest.raises(hp.InputError, match="a.npy holds the id 60,000"):
        windows[0]


def test_each_document_of_a_file_with_no_index_gets_a_start_token(tmp_path):
    start, end = TOKENIZER.cls_token_id, TOKENIZER.sep_token_id
    np.save(tmp_path / "a.npy", np.array([110, 111, 112, end] * 9, "<u2"))
    windows = hp.MemmapDataset(tmp_path / "a.npy", 11, tokenizer=TOKENIZER, start_token_id=start)
    assert windows.num_tokens == 45 and windows[1]["input_ids"].tolist() == [start, 110, 111, 112, end] * 2


def test_more_files_than_descriptors_stay_mapped(tmp_path):
    for number in range(300):
        np.save(tmp_path / f"{number:03}.npy", np.full(8, number + 5, "<u2"))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        windows = hp.MemmapDataset(tmp_path, 8)
        for path in tmp_path.iterdir():  # Each was mapped when it was opened, or is now.
            windows[int(path.stem)]
            path.unlink()
        assert [row["input_ids"][0] for row in windows] == list(range(5, 305))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_long_preparation_is_announced_with_its_time(saved_tokenizer, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", texts := distinct_documents(100))
    rate = sum(len(text.encode()) for text in texts) / (2 * 3600)
    values = {"SCANNED_BYTES": 0, "_TEXT_RATE": rate, "_TEXT_RATE_WITH_TOKIE": rate, "available_cores": lambda: 1}
    for name, value in values.items():
        monkeypatch.setattr(f"hf_pretrain.runner.corpora.{name}", value)
    for run, warns in [("first", True), ("cached", False)]:
        assert (
            run_recipe("causal_lm", flags(path, tmp_path / run, f"--tokenizer_name {saved_tokenizer} --max_steps 1"))
            == 0
        )
        assert ("will take about 2.0 hours. With --streaming" in (tmp_path / run / "train.log").read_text()) == warns
