"""With no flag but the file, plain text gives the documents that its reader would see."""

import collections
import copy
import gzip
import json
import logging
import textwrap

import pytest
from transformers import AutoTokenizer

import hf_pretrain as hp
from hf_pretrain.cli import main
from hf_pretrain.data.streaming.sources import Counts
from hf_pretrain.text.reading.documents import Documents

from ...data.streaming.test_sources import text_source
from ...launching import flags, run_recipe
from ...parts import CHINESE, ENGLISH, distinct_documents, documents, make_tokenizer, write_jsonl
from .test_documents import read

PARAGRAPHS = [f"“Day {n},” he wrote. " + " ".join(ENGLISH[n % 6 :] + ENGLISH[: n % 4]) for n in range(24)]
HAN = [f"第{n}天。" + "".join(CHINESE[n % 8 :] + CHINESE) for n in range(24)]
BOOK = "\n\n".join(textwrap.fill(one, 70) for one in PARAGRAPHS)
HAN_BOOK = "\n".join(one[at : at + 30] for one in HAN for at in range(0, len(one), 30))
NOVEL = "\n".join(f"\u3000\u3000{one}" for one in HAN)
CHAPTERS = "\n\n".join(f"Chapter {n + 1}\n\n" + "\n".join(PARAGRAPHS[n::3]) for n in range(3))
PAGES = [f"# Page {n}\n\nBy a keeper  \n{PARAGRAPHS[n]}\n\n```python\ndef f():\n    return {n}\n```" for n in range(5)]
STORIES = [f"{PARAGRAPHS[n]}\n{ENGLISH[n % 6]}\n\n{PARAGRAPHS[n + 1]}" for n in range(12)]
ARTICLES = ["\n".join([f"第{n}天。", *CHINESE * 5]) for n in range(4)]
LAWS = ["Chapter 1 of the act is short.", *PARAGRAPHS, "Chapter 11 bankruptcy is rare."]
# The files, their documents, and the code page that Windows would save them in.
LAYOUTS = {
    "wrapped book": ({"a.txt": BOOK}, [BOOK], "cp1252"),
    "spaces at line ends": ({"a.txt": BOOK.replace("\n", " \n")}, [BOOK], "cp1252"),
    "wrapped Chinese book": ({"a.txt": HAN_BOOK}, [HAN_BOOK], "gbk"),
    "indented novel": ({"a.txt": NOVEL}, [NOVEL], "gbk"),
    "chapters": ({"a.txt": CHAPTERS}, [CHAPTERS], "cp1252"),
    "Markdown": ({f"{n}.md": page for n, page in enumerate(PAGES)}, PAGES, "cp1252"),
    "Markdown named .txt": ({"a.txt": PAGES[0]}, PAGES[:1], "cp1252"),
    "lines": ({"a.txt": "\n".join(PARAGRAPHS)}, PARAGRAPHS, "cp1252"),
    "lines that begin like chapters": ({"a.txt": "\n".join(LAWS)}, LAWS, "cp1252"),
    "lines and a stray mark": ({"a.txt": "\n".join(["</s>", *HAN * 5])}, HAN * 5, "gbk"),
    "Chinese lines": ({"a.txt": "\n".join(HAN)}, HAN, "gbk"),
    "spaced lines": ({"a.txt": "\n\n".join(HAN)}, HAN, "gbk"),
    "lines with a few blank ones": ({"a.txt": "\n\n".join(["\n".join(HAN * 2)] * 3)}, HAN * 6, "gbk"),
    "sentences in blocks": ({"a.txt": "\n\n".join(ARTICLES)}, ARTICLES, "gbk"),
    "TinyStories": ({"a.txt": "\n<|endoftext|>\n".join([*STORIES, ""])}, STORIES, "cp1252"),
    "a folder of several kinds": ({"a.txt": BOOK, "b.txt": "\n".join(PARAGRAPHS)}, [BOOK, *PARAGRAPHS], "cp1252"),
}


def streamed_texts(path):
    source = text_source(path)
    stretches = source.stretches(500)
    every = (one for number in range(stretches.groups) for one in stretches.group(0, number))
    return [text for stretch in every for text in source.read(stretch, Counts())]


@pytest.mark.parametrize("saved", ["unix", "utf-8-sig", "utf-16", "ansi"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_documents_are_right_however_the_files_are_stored(name, saved, tmp_path):
    files, wanted, code_page = LAYOUTS[name]
    encoding = {"unix": "utf-8", "ansi": code_page}.get(saved, saved)
    for suffix, pack in {"": bytes, ".gz": gzip.compress}.items():
        (folder := tmp_path / f"texts{suffix}").mkdir()
        for file, text in files.items():
            content = f"{text}\n".replace("\n", "\n" if saved == "unix" else "\r\n")
            (folder / f"{file}{suffix}").write_bytes(pack(content.encode(encoding)))
        assert read(folder) == wanted
        backwards = read(sorted(folder.iterdir(), reverse=True))
        assert sorted(streamed_texts(folder)) == sorted(backwards) == sorted(wanted)


@pytest.mark.parametrize(("texts", "end"), [(STORIES, "\n<|endoftext|>\n"), (ARTICLES, "\n\n")])
def test_documents_of_several_lines_are_read_from_anywhere_in_a_file(texts, end, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.text.reading.chunks.CHUNK_BYTES", 700)
    (tmp_path / "a.txt").write_text(end.join(texts))
    source, whole = text_source(tmp_path), Documents(tmp_path)
    streamed = [list(source.read(stretch, Counts())) for stretch in source.stretches(300)]
    prepared = [list(whole.read(chunk, Counts())) for chunk in whole.chunks(slice(None))]
    for parts in (streamed, prepared):
        assert [text for part in parts for text in part] == texts and max(map(len, parts)) <= 2


def test_one_line_says_what_was_chosen(tmp_path, caplog):
    caplog.set_level(logging.INFO, "hf_pretrain")
    for name, text in {"a.txt": BOOK, "b.txt": HAN_BOOK, "c.txt": "\n".join(HAN)}.items():
        (tmp_path / name).write_text(text)
    source = Documents(tmp_path)
    assert list(source) == list(source)
    (record,) = caplog.records
    assert record.levelname == "INFO" and "a.txt and 1 more with one document in each file; " in record.message
    assert "c.txt with a document on each line" in record.message


def test_a_library_in_one_file_is_cut_between_paragraphs(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.text.reading.plain._PART_CHARS", 1000)
    (tmp_path / "a.txt").write_text(BOOK)
    parts = read(tmp_path)
    assert len(parts) > 3 and "\n\n".join(parts) == BOOK


def test_a_stray_byte_in_a_book_costs_one_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(f"{BOOK}\n".encode() + b"caf\xe9\n" + BOOK.encode())
    with pytest.raises(hp.InputError, match=f"line {BOOK.count(chr(10)) + 2}: .*--encoding"):
        read(tmp_path)
    assert read(tmp_path, skip_broken=True) == [f"{BOOK}\n{BOOK}"]


@pytest.mark.parametrize("place", ["{}", "file://{}"])
def test_a_corpus_that_was_prepared_by_lines_is_reused_only_where_lines_are_chosen(place, tmp_path):
    (folder := tmp_path / "texts").mkdir()
    (folder / "a.txt").write_text("\n".join(HAN))
    write_jsonl(folder / "b.jsonl", documents(9))
    arguments = place.format(folder), tmp_path / "corpus", make_tokenizer("wordpiece")
    assert len(hp.prepare(*arguments, document_unit="line")) == len(hp.prepare(*arguments)) == 33
    (folder / "a.txt").write_text(HAN_BOOK)
    hp.prepare(*arguments, document_unit="line", overwrite=True)
    with pytest.raises(hp.InputError, match="--overwrite"):
        hp.prepare(*arguments)


def test_the_command_chooses_too(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("\n\n".join(ARTICLES))
    make_tokenizer("wordpiece").save_pretrained(tokenizer := tmp_path / "tokenizer")
    main(["prepare", str(tmp_path / "a.txt"), "--tokenizer", str(tokenizer), "--output", str(tmp_path / "corpus")])
    assert ": 4 documents" in capsys.readouterr().out


def test_a_streamed_source_opens_only_a_few_files_at_its_start(tmp_path, monkeypatch):
    for number in range(20):
        (tmp_path / f"{number}.txt").write_text(BOOK)
    opened, open_file = collections.Counter(), type(tmp_path).open

    def counting(path, *more):
        opened[path] += 1
        return open_file(path, *more)

    monkeypatch.setattr(type(tmp_path), "open", counting)
    text_source(tmp_path)
    assert len(opened) < 5


@pytest.fixture
def trained_on(monkeypatch):
    """The ids of the last run's first rows."""
    load_windows, ids = hp.Recipe.load_windows, []

    def noting(recipe, *more):
        train, held_out = load_windows(recipe, *more)
        ids[:] = [one for number in range(20) for one in train[number]["input_ids"].tolist()]
        return train, held_out

    monkeypatch.setattr(hp.Recipe, "load_windows", noting)
    return ids


@pytest.mark.parametrize("more", ["", "--streaming"])
@pytest.mark.parametrize("mark", ["<|endoftext|>", "<|fin|>"], ids=["yet to be trained", "unusual"])
def test_the_end_token_alone_on_a_line_ends_a_document(mark, more, trained_on, tmp_path):
    stories = (f"{text}\nIt was day.\n{mark}\n" for text in distinct_documents(200, sentences=1))
    (tmp_path / "a.txt").write_text("".join(stories))
    if mark == "<|fin|>":
        tokenizer = copy.deepcopy(make_tokenizer("bpe"))
        tokenizer.add_special_tokens({"eos_token": mark})
        tokenizer.save_pretrained(tmp_path / "tokenizer")
        more += f" --tokenizer_name {tmp_path}/tokenizer"
    assert run_recipe("causal_lm", flags(tmp_path / "a.txt", tmp_path / "run", f"--max_steps 1 {more}")) == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run")
    text = tokenizer.decode(trained_on, skip_special_tokens=True)
    assert "|" not in text and "。\nIt was" in text
    assert trained_on.count(tokenizer.eos_token_id) == pytest.approx(text.count("day"), rel=0.3)
    assert mark == "<|fin|>" or not any("oftext" in token for token in tokenizer.get_vocab() if token != mark)


def test_a_stored_run_keeps_its_unit(tmp_path):
    (tmp_path / "a.txt").write_text(BOOK)
    for more in ("--max_steps 1 --document_unit line", "--max_steps 2"):
        assert run_recipe("causal_lm", flags(tmp_path / "a.txt", tmp_path / "run", more)) == 0
    assert json.loads((tmp_path / "run/settings.json").read_text())["document_unit"] == "line"
