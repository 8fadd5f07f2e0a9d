"""The eras of an epoch have the documents that `prepare` gives, each once."""

import collections
import gzip
import io
import json
import lzma
import struct

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_pretrain as hp
from hf_pretrain.data.corpus.token_files import TokenFiles
from hf_pretrain.data.formats.megatron import index_bytes
from hf_pretrain.data.held_out.filter import HeldOutFilter, Passages
from hf_pretrain.data.streaming.eras import EraMaker, EraStart
from hf_pretrain.data.streaming.stretches import Stretches
from hf_pretrain.data.streaming.text import TextSource
from hf_pretrain.data.streaming.tokens import TokenSource
from hf_pretrain.remote.paths import as_path
from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.reading.files import Selection
from hf_pretrain.text.reading.records import ReadOptions
from hf_pretrain.text.tokenization.vocabulary import Vocabulary, concatenate

from ...parts import ENGLISH, distinct_documents, make_tokenizer, write_jsonl
from ...text.reading.test_documents import BROKEN, SAME, zstd
from ..formats.test_foreign import npy

TOKENIZER = make_tokenizer("wordpiece")
TEXTS = distinct_documents(300, sentences=2)
LINES = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\r\n" for n, text in enumerate(TEXTS))
TABLE = pa.table({"text": TEXTS})


def parquet(table=TABLE, **options):
    pyarrow.parquet.write_table(table, out := io.BytesIO(), **options)
    return out.getvalue()


def feather():
    pyarrow.feather.write_feather(TABLE, out := io.BytesIO())
    return out.getvalue()


LARGE = {
    "large.jsonl": LINES.encode("utf-8-sig"),
    "large gb.jsonl": LINES.encode("gb18030"),
    "large wide.jsonl": LINES.encode("utf-16"),
    "ascii first.txt": "\n".join([" ".join(ENGLISH * 20)] * 30 + TEXTS).encode("gb18030"),
    "large.jsonl.zst": zstd(LINES.encode()),
    "large.txt.xz": lzma.compress("\n".join(TEXTS).encode()),
    "large wrapped.jsonl": json.dumps({"data": TABLE.to_pylist()}).encode(),
    "large.json": json.dumps(TABLE.to_pylist(), indent=1).encode(),
    "large.csv": ("id,text\n" + "".join(f'{n},"{text}\n{text[:5]}"\n' for n, text in enumerate(TEXTS))).encode(),
    "groups.parquet": parquet(row_group_size=7),
    "one group.parquet": parquet(),
    "packed.parquet.gz": gzip.compress(parquet(row_group_size=50)),
    "ids.parquet": parquet(pa.table({"input_ids": TOKENIZER(TEXTS)["input_ids"]}), row_group_size=9),
    "large.arrow": feather(),
    "wiki_01": "".join(f'<doc id="{n}">\n{text}&amp;\n</doc>\n' for n, text in enumerate(TEXTS)).encode(),
}


def maker_of(source, size=12_000, seed=0, held_out=()):
    end = TOKENIZER.sep_token_id
    passages = Passages.together([Passages.of(*concatenate(list(corpus)), end) for corpus in held_out])
    return EraMaker(source, TOKENIZER, HeldOutFilter(passages, [], end), None, size, seed)


def eras(maker):
    """Those of one epoch, by their starts. Each is a list of documents."""
    found, start = {}, EraStart()
    while start and not start.epoch:
        found[start], start = documents_in(*maker.make(start))
    return found


def documents_in(made, era):
    return [tuple(ids) for ids in np.split(made.tokens, made.lengths.cumsum()[:-1]) if len(ids)], era.next


def streamed(source, **options):
    return collections.Counter(one for era in eras(maker_of(source, **options)).values() for one in era)


def text_source(path, **options):
    return TextSource(Documents(as_path(path), ReadOptions(**options)))


def token_source(path, dtype=None, start=None):
    return TokenSource(TokenFiles([path], dtype, Selection()), Vocabulary.of(TOKENIZER), start, needs_sentences=False)


def prepared(path, folder, **options):
    return collections.Counter(map(tuple, hp.prepare(path, folder, TOKENIZER, num_workers=1, **options)))


@pytest.mark.parametrize("name", SAME | LARGE)
def test_any_file_gives_the_documents_of_prepare_here_and_at_a_url(name, tmp_path):
    (path := tmp_path / name).write_bytes((SAME | LARGE)[name])
    wanted, size = prepared(path, tmp_path / "corpus"), 30_000 if name in LARGE else 640
    assert streamed(text_source(path), size=size) == streamed(text_source(f"file://{path}"), size=size) == wanted


@pytest.mark.parametrize(
    "options", [{"document_unit": "block"}, {"document_unit": "file"}, {"document_separator": "。"}]
)
def test_a_folder_of_all_sizes_and_kinds_with_other_units(options, tmp_path):
    (folder := tmp_path / "texts").mkdir()
    for number, count in enumerate([0, 1, 1, 2, 150, 3, 40]):
        (folder / f"{number}.txt").write_text("".join(text + "\n" * (n % 3) for n, text in enumerate(TEXTS[:count])))
    (folder / "a.parquet").write_bytes(LARGE["groups.parquet"])
    assert streamed(text_source(folder, **options)) == prepared(folder, tmp_path / "corpus", **options)


LATE = {
    "late.jsonl": LINES.encode() + b'{"text": \n' + LINES.encode(),
    "cut.jsonl.gz": gzip.compress(LINES.encode())[:-900],
    "cut.parquet": LARGE["groups.parquet"][:-50],
}


@pytest.mark.parametrize("name", BROKEN | LATE)
def test_a_broken_file_gets_the_message_of_prepare(name, tmp_path):
    (path := tmp_path / name).write_bytes((BROKEN | LATE)[name])
    with pytest.raises(hp.InputError) as wanted:
        prepared(path, tmp_path / "corpus")
    with pytest.raises(hp.InputError) as found:
        streamed(text_source(path))
    assert str(found.value) == str(wanted.value)


def test_skipped_records_are_counted_in_the_log(tmp_path, caplog):
    (path := tmp_path / "a.jsonl").write_bytes(LATE["late.jsonl"])
    assert streamed(text_source(path, skip_broken=True)).total() == 600 and "Skipped 1 broken" in caplog.text


@pytest.mark.parametrize("kind", ["prepared", "megatron", "datatrove", "numpy", "bare"])
def test_token_files_give_each_document_once(kind, tmp_path):
    corpus = hp.prepare([TEXTS], tmp_path / "prepared", TOKENIZER)
    documents = [ids[: -1 if kind in ("megatron", "datatrove") else None] for ids in corpus]  # An index marks these.
    ids, lengths = np.concatenate(documents).astype("<u2"), np.array(list(map(len, documents)))
    files = {
        "megatron": {"a.bin": ids.tobytes(), "a.idx": index_bytes(lengths, "<u2")},
        "datatrove": {"a.ds": ids.tobytes(), "a.ds.index": struct.pack(f"<{len(lengths)}Q", *lengths.cumsum())},
        "numpy": {"a.npy": npy(ids.astype("<i4"))},
        "bare": {"a.bin": ids.tobytes()},
    }
    (folder := tmp_path / kind).mkdir(exist_ok=True)
    for name, content in files.get(kind, {}).items():
        (folder / name).write_bytes(content)
    for place in (folder, f"file://{folder}"):
        source = token_source(place, "uint16" if kind == "bare" else None)
        assert streamed(source, size=4000) == collections.Counter(map(tuple, documents))


def test_a_token_file_with_no_ends_is_cut_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.streaming.tokens._SEARCHED", 50)
    ids = np.random.default_rng(0).integers(110, len(TOKENIZER), 20_000).astype("<u2")
    np.save(tmp_path / "a.npy", ids)
    pieces = list(streamed(token_source(tmp_path / "a.npy"), size=20_000).elements())
    assert len(pieces) > 64 and sorted(np.concatenate(pieces)) == sorted(ids)


@pytest.mark.parametrize(("value", "message"), [(0, "zeros in a row"), (60_000, "beyond the vocabulary")])
def test_a_bad_part_of_a_token_file_is_named_when_it_is_read(value, message, tmp_path):
    np.save(tmp_path / "a.npy", np.array([111, 112] * 50_000 + [value] * 40_000, "<u2"))
    with pytest.raises(hp.InputError, match=f"a.npy .*{message}"):
        streamed(token_source(tmp_path / "a.npy"), size=1 << 22)


@pytest.mark.parametrize("name", ["large.jsonl", "large.jsonl.zst", "groups.parquet", "one group.parquet"])
def test_an_era_is_the_same_when_it_is_made_alone(name, tmp_path):
    (path := tmp_path / name).write_bytes(LARGE[name])
    in_order = eras(maker_of(text_source(path), 6000))
    assert len(in_order) > 3
    for start, documents in in_order.items():
        assert documents_in(*maker_of(text_source(path), 6000).make(start))[0] == documents
    assert name != "large.jsonl" or eras(maker_of(text_source(path), 6000, seed=1)) != in_order


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_every_era_of_a_sorted_corpus_has_each_source(suffix, tmp_path):
    sources = [distinct_documents(2000, 0, 1), [f"{ENGLISH[n % 6]} {ENGLISH[n // 6 % 6]}" for n in range(1000)]]
    for number, texts in enumerate(sources):
        lines = write_jsonl(path := tmp_path / f"{number}.{suffix}", texts).read_bytes()
        path.write_bytes(gzip.compress(lines) if suffix.endswith("gz") else lines)  # The second packs far better.
    chinese = TOKENIZER.convert_tokens_to_ids("。")
    shares = [
        np.mean([chinese in one for one in era]) for era in eras(maker_of(text_source(tmp_path), 30_000)).values()
    ]
    assert len(shares) > 5 and shares == pytest.approx([2 / 3] * len(shares), abs=0.08)


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=30), st.integers(1, 300), st.integers(0, 99))
def test_the_groups_cover_every_byte_once(sizes, size, key):
    stretches, covered = Stretches(dict(enumerate(sizes)), size, lambda file: file % 3 * 100), [0] * len(sizes)
    every = [one for number in range(stretches.groups) for one in stretches.group(key, number)]
    for files, start, stop in every:
        for file in files:
            covered[file] += len(range(sizes[file])[start:stop])
    assert covered == sizes and len(set(every)) == len(every)


@pytest.mark.parametrize("name", ["large.jsonl", "large.jsonl.zst", "groups.parquet", "large wide.jsonl"])
def test_the_size_is_estimated(name, tmp_path):
    (path := tmp_path / name).write_bytes(LARGE[name])
    assert text_source(path).size == pytest.approx(len("".join(TEXTS).encode()), rel=0.01)


def test_copies_and_quotes_of_held_out_text_are_left_out_but_not_a_stock_phrase(tmp_path):
    held, phrase = distinct_documents(3, 5, sentences=4), TEXTS[0][:14]
    corpus = hp.prepare([[*held, phrase]], tmp_path / "held", TOKENIZER)
    copies = [held[0], held[1][:40] + "你" + held[1][41:], "".join([*TEXTS[:9], held[2]]), phrase]
    path = write_jsonl(tmp_path / "a.jsonl", [*copies, *(kept := ["".join(TEXTS[:3]), *TEXTS[3:]])])
    assert streamed(text_source(path), held_out=[corpus]) == prepared([kept], tmp_path / "kept")


def test_an_http_folder_is_refused_before_any_request():
    with pytest.raises(hp.InputError, match="no folders"):
        as_path("http://127.0.0.1:9/d/")
