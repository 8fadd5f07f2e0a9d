import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from hf_pretrain import InputError
from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.reading.hub_datasets import HubDataset
from hf_pretrain.text.reading.records import MAX_DOCUMENT_CHARS, ReadOptions

from ...parts import CHINESE, ENGLISH

TEXTS = ["今天天气很好，我们一起去公园散步。", 'He said, "wait; please".', "学习语言需要时间和耐心。"]
TRADITIONAL = ["今天天氣很好，我們一起去公園散步。", "學習語言需要時間和耐心。"]


def read(source, **options):
    return list(Documents(source, ReadOptions(**options)))


def jsonl(key="text", **more):
    return "".join(json.dumps({**more, key: text}, ensure_ascii=False) + "\n" for text in TEXTS)


def table(delimiter=",", header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


PLAIN = "\n".join(TEXTS)
ROWS = [{"text": text} for text in TEXTS]
SAME = {
    "plain.txt": PLAIN.encode(),
    "bom crlf.TXT": PLAIN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "trailing.txt": PLAIN.replace("\n", " \t\n").encode(),
    "old mac.txt": PLAIN.replace("\n", "\r").encode(),
    "语料 [1] (copy).txt": PLAIN.encode("utf-16"),
    "no-mark.txt": PLAIN.encode("utf-16-be"),
    "gb.txt": PLAIN.encode("gb18030"),
    "wiki_00": jsonl().encode(),
    "corpus.gz": gzip.compress(PLAIN.encode()),
    "a.jsonl": jsonl().encode(),
    "nulls.jsonl": ('{"text": null}\n\n{"text": " "}\n{"text": NaN}\n' + jsonl()).encode(),
    "capital.jsonl": jsonl("Text").encode(),
    "content.jsonl": jsonl("content", id="a1", score=3).encode(),
    "lines.json": jsonl().encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "a.jsonl.gz": gzip.compress(jsonl().encode()),
    "a.jsonl.bz2": bz2.compress(jsonl().encode()),
    "a.JSONL.XZ": lzma.compress(jsonl().encode()),
    "frames.txt.zst": zstd(PLAIN.encode()[:20]) + zstd(PLAIN.encode()[20:]),
    "pzstd.txt.zst": b"\x50\x2a\x4d\x18\4\0\0\0\0\0\0\0" + zstd(PLAIN.encode()),
    "already unpacked.txt.gz": PLAIN.encode(),
    "pandas.json": json.dumps([{"text": float("nan")}, *ROWS]).encode(),
    "a.csv": table().encode(),
    "semicolons.csv": table(";").encode("gb18030"),
    "excel.csv": ("sep=;\r\nExport of May;\r\n;\r\n" + table(";", ("id", " Text ")) + ";\r\n").encode("utf-8-sig"),
    "unicode text.csv": table("\t", ("id", "content")).encode("utf-16"),
    "a.tsv": table("\t").encode(),
    "one column.csv": ("text\n" + PLAIN).encode(),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    (tmp_path / name).write_bytes(SAME[name])
    assert read(tmp_path / name) == TEXTS


@pytest.mark.parametrize("encoding", ["big5", "gb18030"])
def test_traditional_text_is_told_apart_in_both_encodings(encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes("\n".join(TRADITIONAL).encode(encoding))
    assert read(tmp_path / "a.txt") == TRADITIONAL


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030", "big5", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("indent", range(3))
def test_the_sample_of_a_long_file_does_not_end_inside_a_character(encoding, indent, tmp_path):
    texts = ["a" * indent + TRADITIONAL[0], *TRADITIONAL * 5000]
    (tmp_path / "a.txt").write_bytes("\n".join(texts).encode(encoding))
    assert read(tmp_path / "a.txt") == texts


def test_a_little_chinese_among_much_ascii_is_read(tmp_path):
    texts = ["plain English"] * 20_000 + TEXTS + ["plain English"] * 5000
    (tmp_path / "a.txt").write_bytes("\n".join(texts).encode("gb18030"))
    assert read(tmp_path / "a.txt") == texts


def test_one_stray_byte_does_not_turn_utf8_into_windows_1252(tmp_path):
    text = "Le café est déjà prêt à être bu."
    (tmp_path / "a.txt").write_bytes(text.encode() + b"\ncaf\xe9\n")
    with pytest.raises(InputError, match="line 2"):
        read(tmp_path / "a.txt")
    assert read(tmp_path / "a.txt", skip_broken=True) == [text]


def test_one_stray_byte_after_much_english_is_named(tmp_path):
    lines = [f"{line} It was late—too late." for line in ENGLISH * 9]
    (tmp_path / "a.txt").write_bytes("\n".join(lines).encode() + b"\nWe met at the caf\xe9.\n")
    with pytest.raises(InputError, match="line 55.*--encoding"):
        read(tmp_path / "a.txt")


LEGACY = {
    "cp1250": "Dziś rano poszliśmy nad rzekę, żeby zobaczyć łódź.",
    "cp1254": "Bu sabah ırmağın kıyısında yürüdük ve kuşları izledik.",
    "cp1251": "Сегодня утром мы пошли к реке посмотреть на лодку.",
    "koi8_r": "сегодня утром мы пошли к реке посмотреть на лодку",
    "cp1257": "Šį rytą nuėjome prie upės pažiūrėti valties.",
    "euc_jp": "今朝は川まで歩いて、古い舟を見に行きました。",
    "cp932": "きょうはいいてんきですね",
    "euc_kr": "오늘은 날씨가 아주 좋습니다. 함께 공원에 갑시다.",
}


@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("encoding", LEGACY)
def test_another_code_page_is_read_as_written_or_refused(encoding, count, tmp_path):
    texts = [LEGACY[encoding]] * count
    (tmp_path / "a.txt").write_bytes("\n".join(texts).encode(encoding))
    assert read(tmp_path / "a.txt", encoding=encoding) == texts
    try:
        assert read(tmp_path / "a.txt") == texts
    except InputError as error:
        assert "--encoding" in str(error)


@pytest.mark.parametrize(("name", "encoding"), [("luxun", "gbk"), ("wiki_drcd_traditional", "cp950")])
def test_every_page_of_real_chinese_is_detected(name, encoding, real_data, tmp_path):
    text = "\n".join(read(real_data / f"zh/{name}.jsonl")).encode(encoding, "ignore").decode(encoding)
    for start in range(0, 500_000, 2000):
        (tmp_path / "a.txt").write_bytes((page := text[start : start + 2000]).encode(encoding))
        assert "\n".join(read(tmp_path / "a.txt")).split() == page.split()


@pytest.mark.parametrize("text", ["“No?”", "哦，还有吗？", "看，看，看，", "½ ± §", "∑∫√≈", "é" * 20])
def test_valid_utf8_is_never_read_as_another_encoding(text, tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes(f"{text}\n".encode())
    assert read(tmp_path / "a.txt") == [text] and not caplog.text


SENTENCES = {
    **dict.fromkeys(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030"], CHINESE + ENGLISH),
    "big5": TRADITIONAL + ENGLISH,
    "cp1252": ["Le café est déjà prêt.", "“It’s late,” she said.", *ENGLISH],
}


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_supported_encoding_is_read_right_or_the_flag_is_named(encoding, name, tmp_path):
    generator, right = random.Random(0), 0
    for count in [1, 2, 5, 50] * 10:
        texts = generator.choices(SENTENCES[encoding], k=count)
        texts[0] = texts[0][: generator.randint(1, 20)].strip()
        lines = texts if name == "a.txt" else [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
        (tmp_path / name).write_bytes("\n".join(lines).encode(encoding))
        try:
            assert read(tmp_path / name) == texts
            right += 1
        except InputError as error:
            assert "--encoding" in str(error)
    assert right >= (40 if encoding.startswith("utf-8") else 30)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("start", [b'{\x81"text"', b'{"te\x81xt"'])
def test_a_bad_byte_outside_the_text_names_the_flag(start, name, tmp_path):
    (tmp_path / name).write_bytes(start + f': "{TEXTS[0]}"}}\n'.encode())
    with pytest.raises(InputError, match="--encoding"):
        read(tmp_path / name)


def test_columnar_files_datasets_folders_and_globs(tmp_path):
    data = datasets.Dataset.from_dict({"content": [*TEXTS, None]})
    pyarrow.parquet.write_table(data.data.table, tmp_path / "a.parquet")
    pyarrow.feather.write_feather(data.data.table, tmp_path / "b.arrow")
    data.save_to_disk(tmp_path / "saved")
    for source in (data, data.to_iterable_dataset(), tmp_path / "saved", tmp_path / "*.parquet", tmp_path / "b.arrow"):
        assert read(source) == TEXTS
    assert read(tmp_path) == TEXTS * 3


def test_a_named_dataset_is_streamed_with_a_split_and_a_cap(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"text": "other"}\n')
    (tmp_path / "test.jsonl").write_text(jsonl())
    assert read(HubDataset(str(tmp_path), split="test"), max_documents=2) == TEXTS[:2]
    with pytest.raises(InputError, match="--dataset_split"):
        read(HubDataset(str(tmp_path), split="dev"))


def test_a_document_can_be_a_line_a_block_or_a_file(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n \nc\n")
    units = {unit: read(tmp_path / "a.txt", document_unit=unit) for unit in ("line", "block", "file")}
    assert units == {"line": ["a", "b", "c"], "block": ["a\nb", "c"], "file": ["a\nb\n \nc"]}


def test_raw_tsv_keeps_its_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Wait," he said.\n')
    assert read(tmp_path / "a.tsv") == ['"Wait," he said.']


BROKEN = {
    "json.jsonl": b'{"text": "a"}\n{"text": "b\n{"text": "c"}\n',
    "number.jsonl": b'{"text": "a"}\n{"text": 5}\n{"text": "c"}\n',
    "field.jsonl": b'{"text": "a"}\n{"other": "b"}\n{"text": "c"}\n',
    "surrogate.jsonl": b'{"text": "a"}\n{"text": "\\ud800"}\n{"text": "c"}\n',
    "deep.jsonl": b'{"text": "a"}\n{"text": "b", "x": ' + b"[" * 300 + b"]" * 300 + b'}\n{"text": "c"}\n',
    "deeper.jsonl": b'{"text": "a"}\n' + b"[" * 10**6 + b'\n{"text": "c"}\n',
    "bytes.txt": b"\xef\xbb\xbfa\n\xff\nc\n",
    "quote.csv": b'id,text\n1,"b\n2,a\n3,c\n',
    "cells.csv": b"id,text\n1,b,b\n2,a\n3,c\n",
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_line_is_named_or_counted(name, tmp_path):
    (tmp_path / name).write_bytes(BROKEN[name])
    with pytest.raises(InputError, match=rf"{name}, line 2: .*--skip_broken"):
        read(tmp_path / name)
    documents = Documents(tmp_path / name, ReadOptions(skip_broken=True))
    assert list(documents) == ["a", "c"] and documents.skipped["broken"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"title": "a", "content": "b"}', "'title', 'content'.*--text_column"),
        ("a.csv", b"text,a;text\n1,2;3", "--delimiter"),
        ("a.csv", b"id,type,body\n1,video,a\n2,text,b\n3,image,c", "no column 'text'"),
        ("a.csv", b"id,text,note\n1,a,\n2,Hello, world,", "line 3.*4 cells"),
        ("a.tsv", b'id\ttext\n1\t"Wait\n2\tfor\n3\tme."', "line 2.*--quoting"),
        ("a.csv", b"text,text\na,b", "two columns"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2.*cut short"),
        ("a.txt.gz", gzip.compress(PLAIN.encode())[:-12], "whole"),
        ("a.txt.zst", zstd(PLAIN.encode())[:-5], "whole"),
        ("a.parquet", b"PAR1 cut", "whole Parquet"),
        ("a.csv", b"PK\x03\x04", "Office"),
        ("a.dat", b"\x01\0\0\0\x02\0\0\0", "binary"),
    ],
)
def test_what_cannot_be_read_is_refused_with_a_fix(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_a_huge_document_is_refused_without_being_held(tmp_path):
    with gzip.open(tmp_path / "a.txt.gz", "wb", compresslevel=1) as file:
        for _ in range(6):
            file.write(b"a" * MAX_DOCUMENT_CHARS)
    tracemalloc.start()
    with pytest.raises(InputError, match="line 1.*limit"):
        read(tmp_path / "a.txt.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * MAX_DOCUMENT_CHARS


def test_a_json_array_larger_than_the_buffer_is_streamed(tmp_path):
    texts = [f'text {number} \\ " ' * (number % 900) + "." for number in range(0, 3000, 7)]
    (tmp_path / "a.json").write_text(json.dumps([{"n": 1.5, "text": text} for text in texts]))
    assert read(tmp_path / "a.json") == texts


@pytest.mark.parametrize("first", ["[broken", '{"meta": "a header"}'])
def test_a_bad_first_line_can_be_skipped_too(first, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{first}\n{jsonl()}")
    with pytest.raises(InputError, match="line 1"):
        read(tmp_path / "a.jsonl")
    assert read(tmp_path / "a.jsonl", skip_broken=True) == TEXTS


def test_quoting_can_be_settled(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"a\n2\tb"\n')
    assert [read(tmp_path / "a.tsv", quoting=way) for way in ("none", "excel")] == [['"a', 'b"'], ["a\n2\tb"]]


def test_an_empty_file_among_others_is_named(tmp_path, caplog):
    (tmp_path / "a.txt").write_text(PLAIN)
    (tmp_path / "b.csv").write_text("id,text\n")
    assert read(tmp_path) == TEXTS and "b.csv holds no text" in caplog.text
