"""Records with structure, dumps, and folders as people have them."""

import gzip
import io
import json
import lzma
import os
import tarfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from warcio import WARCWriter

from hf_pretrain import InputError
from hf_pretrain.cli import main
from hf_pretrain.text.reading.compression import zstd
from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.reading.files import Selection, select
from hf_pretrain.text.reading.records import ReadOptions
from hf_pretrain.text.tokenization.tokenizers import load_tokenizer, train_tokenizer

from ...parts import write_jsonl
from .test_documents import PLAIN, TEXTS, jsonl, read

LINES = ["河边柳树发新芽。", "桥上孩童放纸鸢。"]
BOOK = {"文件名": "甲.txt", "段落": [{"行号": n, "md5": "0" * 32, "内容": line} for n, line in enumerate(LINES)]}
RECORDS = [
    ({"title": "其一", "paragraphs": LINES}, "paragraphs"),
    ({"text": LINES}, "text"),
    (BOOK, "段落.内容"),
    (BOOK, "段落"),
    ({"doc": {"id": 1, "text": "\n".join(LINES)}}, "doc.text"),
    ({"a.b": {"c": [LINES]}}, "a.b.c"),
    ({"Title": LINES[0], "body": {"content": LINES[1]}}, ["title", "body.content"]),
]


@pytest.mark.parametrize(("record", "column"), RECORDS)
def test_a_record_is_one_document_in_every_container(record, column, tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps(record) + "\n") * 3)
    (tmp_path / "a.json").write_text(json.dumps([record] * 3, indent=2))
    pq.write_table(pa.Table.from_pylist([record] * 3), tmp_path / "a.parquet")
    for source in (*tmp_path.iterdir(), datasets.Dataset.from_list([record] * 3)):
        assert read(source, text_column=column) == ["\n".join(LINES)] * 3


def test_joined_fields_may_be_empty_but_not_misspelt(tmp_path):
    (tmp_path / "a.csv").write_text("title,content\nA,b\n,c\n")
    (tmp_path / "a.jsonl").write_text('{"title": "A", "content": "b"}\n{"content": "c"}\n')
    for path in tmp_path.iterdir():
        assert read(path, text_column=["title", "content"]) == ["A\nb", "c"]
        with pytest.raises(InputError, match="no column 'titel'"):
            read(path, text_column=["titel", "content"])


def test_a_missing_column_shows_the_structure_and_the_flag(tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps(BOOK) + "\n") * 3)
    pq.write_table(pa.Table.from_pylist([BOOK]), tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"段落: \[\{行号: int, md5: str, 内容: str\}.*--text_column 段落.内容 "):
            read(path)


@pytest.mark.parametrize("words", ["--text_column a {}", "{} --text_column a b", "--text_column a b {}"])
def test_the_inputs_may_follow_the_columns(words, tmp_path, capsys):
    (tmp_path / "x.jsonl").write_text('{"a": "first words", "b": "second words"}\n')
    main(["preview", *words.format(tmp_path / "x.jsonl").split(), "--objective", "causal"])
    output = capsys.readouterr().out
    assert "first words" in output and ("second words" in output) == (" b" in words)


def test_rows_beside_a_note_are_read_and_an_article_with_comments_is_kept(tmp_path):
    for name in ("a.json", "a.jsonl"):
        (tmp_path / name).write_text(json.dumps({"content": "v1", "data": [{"text": text} for text in TEXTS]}))
        assert read(tmp_path / name) == TEXTS
        (tmp_path / name).write_text(json.dumps({"content": "An article.", "comments": [{"content": "Nice."}]}))
        assert read(tmp_path / name) == ["An article."]


def test_wikiextractor_output_with_tags_or_as_json(tmp_path):
    articles = [f"Port {n}\n\nIt has {n} piers & a <b." for n in range(3)]
    (tmp_path / "AA").mkdir()
    (tmp_path / "AA/wiki_00").write_text("".join(f'<doc id="1" title="t">\n{one}\n\n</doc>\n' for one in articles))
    write_jsonl(tmp_path / "AA/wiki_01", articles)
    assert read(tmp_path) == read(tmp_path / "*/wiki_*") == articles * 2
    (tmp_path / "AA/wiki_00").write_text('<doc id="1">\nCut')
    with pytest.raises(InputError, match="line 1.*never closed"):
        read(tmp_path)


def test_a_wet_file(tmp_path):
    with (tmp_path / "a.warc.wet.gz").open("wb") as file:
        writer = WARCWriter(file)
        writer.write_record(writer.create_warcinfo_record("a", {"software": "none"}))
        for text in TEXTS:
            writer.write_record(writer.create_warc_record("urn:a", "conversion", io.BytesIO(text.encode())))
    assert read(tmp_path) == TEXTS


NOT_PROSE = {
    "Git LFS": "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n",
    "WikiExtractor": '<mediawiki xmlns="x">\n<page>',
    "HTML": "<!DOCTYPE html>\n<html>",
    "records in tags": "<doc>\n<url>a</url>\n<content>b</content>\n</doc>",
    "subtitle": "1\n00:00:01,000 --> 00:00:02,000\nHello",
    "Python dicts": "{'text': 'a'}\n",
    "a table": "id\ttext\n1\ta\n",
    "mailbox": "From a@b Mon Jan 1 00:00:00 2001\nSubject: c\n",
    "CoNLL-U": "# text = a\n1\ta\ta\tX\t_\t_\t0\troot\t_\t_\n",
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", NOT_PROSE)
def test_what_is_not_prose_is_refused_by_name(name, encoding, tmp_path):
    (tmp_path / "a.txt").write_text(NOT_PROSE[name], "ascii" if name == "Git LFS" else encoding)
    with pytest.raises(InputError, match=name):
        read(tmp_path / "a.txt")
    assert read(tmp_path / "a.txt", file_format="text") != []


def test_json_lines_named_txt_are_read_as_json_under_another_signature(tmp_path, caplog):
    (tmp_path / "a.txt").write_text(jsonl())
    assert read(tmp_path / "a.txt") == TEXTS and "as jsonl" in caplog.text
    assert Documents(tmp_path).signature()[2:] == [["jsonl"]]
    (tmp_path / "a.txt").write_text('{"a": 1} is an object.')
    assert read(tmp_path / "a.txt") == ['{"a": 1} is an object.']


def test_less_usual_packing_is_read_or_named(tmp_path):
    long = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 30})
    (tmp_path / "a.txt.zst").write_bytes(long.compress(PLAIN.encode()) + long.flush())
    (tmp_path / "b.txt.lzma").write_bytes(lzma.compress(PLAIN.encode(), lzma.FORMAT_ALONE))
    assert read(tmp_path) == TEXTS * 2
    with tarfile.open(tmp_path / "c.txt.gz", "w:gz") as archive:
        archive.add(tmp_path / "b.txt.lzma")
    (tmp_path / "d.txt.gz").write_bytes(gzip.compress(PLAIN.encode()) + b"signed")
    (tmp_path / "e.txt").write_bytes(b"\x04\x22\x4d\x18....")
    for name, reason in {"c.txt.gz": "tar archive", "d.txt.gz": "Other bytes follow", "e.txt": "lz4"}.items():
        with pytest.raises(InputError, match=reason):
            read(tmp_path / name)


def test_each_file_is_read_once(tmp_path, caplog):
    (tmp_path / "a.txt").write_text(PLAIN)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(PLAIN.encode()))
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "link.txt").symlink_to("a.txt")
    assert read([tmp_path, os.path.relpath(tmp_path / "a.txt")]) == TEXTS and "repeat others" in caplog.text
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"Other text."))
    assert read(tmp_path) == [*TEXTS, "Other text."]


def test_splits_are_kept_apart(tmp_path, caplog):
    names = ("train", "validation", "test")
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": [name]}) for name in names})
    saved.save_to_disk(tmp_path / "saved")
    (tmp_path / "files").mkdir()
    for name, file in zip(names, ("wiki.train.txt", "wiki_valid-01.txt", "test.txt"), strict=True):
        (tmp_path / "files" / file).write_text(name)
    for source in (tmp_path / "saved", tmp_path / "files", tmp_path / "files/*.txt"):
        assert read(source) == ["train"] and "test, train, validation" in caplog.text
        assert list(Documents(source, ReadOptions(), Selection("validation"))) == ["validation"]
    (tmp_path / "files/latest_interval.txt").write_text("plain")
    assert read(tmp_path / "files") == ["plain", "train"]


DATASETS = [  # What is read, and what is left out.
    ("data/train-00000-of-00010-2d5a1467fff1081b.parquet", "data/validation-00000-of-00001-869c898b519ad725.parquet"),
    ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz"),
    ("wiki.train.raw", "wiki.valid.raw wiki.test.raw"),
    ("ptb.train.txt ptb.char.train.txt", "ptb.valid.txt ptb.char.test.txt"),
    ("TinyStories-train.txt TinyStoriesV2-GPT4-train.txt", "TinyStories-valid.txt TinyStoriesV2-GPT4-valid.txt"),
    ("news2016zh_train.json", "news2016zh_valid.json"),
    ("web_text_zh_train.json", "web_text_zh_valid.json web_text_zh_testa.json"),
    ("cnews.train.txt cnews.vocab.txt", "cnews.val.txt cnews.test.txt"),
    ("train/00.jsonl.zst train/01.jsonl.zst", "val.jsonl.zst test.jsonl.zst"),
    ("train/chunk1/example_train_0.jsonl.zst", "validation/chunk1/example_holdout_0.jsonl.zst"),
    ("train/pos/0_9.txt train/neg/1_1.txt", "test/pos/0_10.txt"),
    ("train/a.md train/b.md", "test/c.md"),
    ("train_10M/childes.train", "dev/childes.dev"),
    ("training-monolingual/news.en-00001-of-00100", "heldout-monolingual/news.en.heldout-00000-of-00050"),
    ("train-v1.1.json", "dev-v1.1.json"),
    ("train.tsv", "dev_matched.tsv test_mismatched.tsv"),
    ("train_sft-00000-of-00003.parquet", "test_sft-00000-of-00001.parquet"),
    ("edufineweb_train_000001.npy", "edufineweb_val_000000.npy"),
    ("corpus_train.txt", "dev.txt"),
    ("train_zh.txt train_en.txt", "valid.txt"),
    ("train.txt", "wiki_valid.txt"),
    ("train.txt", "valid_small.txt"),
    ("train.jsonl", "valid.jsonl my_test.jsonl"),
    ("corpus.txt", "valid.txt test.txt"),
    ("trainData.txt", "testData.txt"),
    ("训练集.csv", "测试集.csv"),
]
TITLES = [
    ["The Midnight Train", "The Test of Time", "dev-setup", "writing-an-eval", "intro", "faq"],
    ["The Train", "The Test"],
    ["the-midnight-train", "the-test-of-time"],
    ["train-stations", "test-scores"],
    ["01-train", "02-test", "03-deploy"],
]
PAGES = [
    *([title + suffix for title in titles] for titles in TITLES for suffix in (".txt", ".md", ".json")),
    ["train.md", "test.md", "eval.md"],
    ["train.txt", "dev-setup.txt"],
    ["how-to-train.txt", "how-to-test.txt", "how-to-install.txt", "faq.txt"],
    ["train/a.md", "dev/b.md", "guide/c.md", "index.md"],
    ["training/a.md", "testing/b.md"],
    [f"guide/{part}/a.md" for part in ("train", "test", "dev", "install")],
]


@pytest.mark.parametrize(("train", "others"), DATASETS)
def test_the_splits_of_well_known_datasets_are_told_apart(train, others):
    files = [Path(name) for name in f"{train} {others}".split()]
    assert select("folder", files, Selection()) == list(map(Path, train.split()))


@pytest.mark.parametrize("names", PAGES)
def test_titles_are_not_splits(names):
    files = list(map(Path, names))
    assert select("folder", files, Selection()) == select("folder", files, Selection("validation")) == files


def test_a_row_that_looks_like_a_header_drops_nothing(tmp_path):
    (tmp_path / "a.csv").write_text("first\nsecond\ncontent\nlast\n")
    with pytest.raises(InputError, match="line 3.*--file_format text"):
        read(tmp_path)
    assert read(tmp_path, file_format="text") == ["first", "second", "content", "last"]


def test_half_an_emoji_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a\\ud83d"}\n')
    with pytest.raises(InputError, match=r"ud83d.*surrogate pair") as caught:
        read(tmp_path)
    assert "--encoding" not in str(caught.value)


def test_a_tokenizer_learns_both_of_two_languages_that_take_turns(monkeypatch):
    texts = ["今天天气很好。" * 5, "rainwater rainwater rainwater rain."] * 200
    monkeypatch.setattr("hf_pretrain.text.tokenization.tokenizers._TRAINING_CHARS", sum(map(len, texts)) // 2)
    assert {"今", "rainwater"} <= train_tokenizer(texts, 100, "wordpiece").get_vocab().keys()


def test_a_sentencepiece_model_that_cannot_be_loaded_names_the_package(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    with pytest.raises(InputError, match="pip install sentencepiece"):
        load_tokenizer(str(tmp_path))
