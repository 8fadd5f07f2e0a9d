"""Workers that read for themselves, restarts, duplicates, and documents that are tokenized in pieces."""

import gzip
import json
import random
import shutil
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from hf_pretrain import InputError, MemmapDataset, TokenCorpus, prepare
from hf_pretrain.cli import main
from hf_pretrain.data.prepare.state import PrepareState
from hf_pretrain.text.encoder import Encoder
from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.tokenization.vocabulary import Vocabulary

from ...crawl import make_crawl
from ...parts import distinct_documents, documents, from_hub, make_tokenizer, write_jsonl
from .test_prepare import files

pytestmark = pytest.mark.usefixtures("small_shards")
BPE, WORDPIECE = make_tokenizer("bpe"), make_tokenizer("wordpiece")
TEXTS = distinct_documents(150)


def texts_of(corpus):
    return [BPE.decode(ids[:-1]) for ids in corpus]


def write(path, texts):
    lines = "".join(json.dumps({"id": "a", "content": text}) + "\n" for text in texts)
    match path.name:
        case "a.parquet":
            pq.write_table(pa.table({"text": texts}), path, row_group_size=7, compression=None)
        case "a.jsonl.gz":
            path.write_bytes(gzip.compress(lines.encode()))
        case "a.jsonl":
            path.write_text(lines)
        case _:
            path.write_bytes("\r\n".join(texts).encode(path.stem))
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "utf-8-sig.txt", "gb18030.txt", "utf-16.txt"])
def test_each_document_is_read_once_by_any_number_of_workers(name, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.workers._RESULTS_IN_MEMORY", 2)
    texts = [*TEXTS[:70], "".join(TEXTS), *TEXTS[70:]]
    inputs = []
    for number in range(3):
        (tmp_path / str(number)).mkdir()
        inputs.append(write(tmp_path / str(number) / name, texts))
    for workers in (1, 2):
        assert texts_of(prepare(inputs, tmp_path / f"out{workers}", BPE, num_workers=workers)) == texts * 3
    assert files(tmp_path / "out1") == files(tmp_path / "out2")


def test_the_parent_reads_only_the_first_chunk(tmp_path, monkeypatch):
    read, here = Documents.read, []
    monkeypatch.setattr(Documents, "read", lambda *given: (here.append(1), read(*given))[1])
    assert len(prepare(write(tmp_path / "a.jsonl", TEXTS), tmp_path / "out", BPE, num_workers=2)) == len(TEXTS)
    assert len(here) == 1


@pytest.mark.parametrize(("name", "place"), [("a.jsonl", "line 121"), ("a.parquet", "row 121")])
def test_a_worker_names_the_line_in_the_whole_file(name, place, tmp_path):
    with pytest.raises(InputError, match=f"{place}: it holds NUL"):
        prepare(write(tmp_path / name, [*TEXTS[:120], "a\0", *TEXTS]), tmp_path / "out", BPE, num_workers=2)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_parts_of_one_file_have_each_document_and_each_skipped_record_once(name, tmp_path):
    path = write(tmp_path / name, [item for text in TEXTS for item in (text, "", 5)])
    BPE.save_pretrained(tmp_path / "tokenizer")
    for part in range(3):
        flags = f"--tokenizer {tmp_path}/tokenizer --output {tmp_path}/out --shard {part}/3 --skip_broken"
        main(["prepare", str(path), *flags.split()])
    corpus = TokenCorpus(tmp_path / "out")
    assert sorted(texts_of(corpus)) == sorted(TEXTS)
    assert [sum(one["skipped"][why] for one in corpus.manifests.values()) for why in ("empty", "broken")] == [150, 150]


@pytest.mark.parametrize("after", [1, 40, 100])
def test_duplicates_are_dropped_alike_after_a_kill_which_rereads_little(after, tmp_path, monkeypatch):
    pages, planted = make_crawl(TEXTS)
    path = write_jsonl(tmp_path / "a.jsonl", pages)
    whole = prepare(path, tmp_path / "whole", BPE, deduplicate=True, num_workers=1)
    assert texts_of(whole) == list(dict.fromkeys(pages))
    assert whole.manifests[whole.path]["report"]["duplicates"] == planted["duplicates"]

    add, read, added, starts = PrepareState.add, Documents.read, [], []

    def dying(*given):
        add(*given)
        added.append(1)
        if len(added) == after:
            raise KeyboardInterrupt

    monkeypatch.setattr(PrepareState, "add", dying)
    with pytest.raises(KeyboardInterrupt):
        prepare(path, tmp_path / "cut", BPE, deduplicate=True, num_workers=2)
    monkeypatch.setattr(Documents, "read", lambda *given: (starts.append(given[1].sources[0].span[0]), read(*given))[1])
    prepare(path, tmp_path / "cut", BPE, deduplicate=True, num_workers=1)
    assert files(tmp_path / "cut") == files(tmp_path / "whole")
    assert min(starts) >= (after - 10) * 1000


def test_a_lost_or_zeroed_shard_is_refused_and_made_again(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    prepare(path, tmp_path / "out", BPE)
    before, shard = files(tmp_path / "out"), tmp_path / "out/shard-00001.bin"
    shard.write_bytes(before[shard.name][:2000].ljust(len(before[shard.name]), b"\0"))
    with pytest.raises(InputError, match="shard-00001.bin is damaged"):
        MemmapDataset(tmp_path / "out", 16).fingerprint()
    prepare(path, tmp_path / "out", BPE)
    shard.unlink()
    prepare(path, tmp_path / "out", BPE)
    assert files(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["shard-00000.bin", "shard-00000.idx", "shard-00000.boundaries"])
def test_inspect_verifies_every_byte(name, corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.corpus.integrity.ALWAYS_VERIFIED_TOKENS", 0)
    path = shutil.copytree(corpus.path, tmp_path / "copy") / name
    main(["inspect", str(path.parent), "--verify"])
    assert "every file matches" in capsys.readouterr().out
    content = bytearray(path.read_bytes())
    content[50] ^= 1
    path.write_bytes(content)
    with pytest.raises(SystemExit):
        main(["inspect", str(path.parent), "--verify"])
    assert f"{name} is damaged" in capsys.readouterr().err


def long_texts():
    generator = random.Random(0)
    runs = [
        "".join(generator.choices(letters, k=9000)) for letters in ("abcdefgh", "0123456789", "中国的天气", "a \n", "=")
    ]
    return ["\n".join(documents(300)), " ".join(documents(300)), *runs, "a" + "e\u0301" * 4000]


def check_pieces(tokenizer, monkeypatch):
    for name, value in {"LONG_TEXT": 2000, "_PIECE": 1500, "_CONTEXT": 150}.items():
        monkeypatch.setattr(f"hf_pretrain.text.encoder.{name}", value)
    encoder, texts = Encoder(Vocabulary(tokenizer)), long_texts()
    (tokens, offsets, levels), whole = encoder.compact(texts, "<i4"), encoder(texts)
    assert np.array_equal(tokens, whole[0]) and np.array_equal(offsets, whole[1])
    assert np.array_equal(levels[: offsets[2]], whole[2][: offsets[2]])
    assert all(len(list(encoder._pieces(text, segments=True))) > 2 for text in texts[:5])


def test_pieces_have_the_ids_of_the_whole(tokenizer, monkeypatch):
    check_pieces(tokenizer, monkeypatch)


PUBLISHED = ["google-bert/bert-base-chinese", "HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_pieces_with_published_tokenizers(name, monkeypatch):
    check_pieces(from_hub(AutoTokenizer, name), monkeypatch)


@pytest.mark.parametrize("name", PUBLISHED)
def test_tokie_gives_the_same_ids_on_long_runs_and_rare_characters(name):
    pytest.importorskip("tokie")
    encoder, generator = Encoder(Vocabulary(from_hub(AutoTokenizer, name))), random.Random(0)
    runs = [
        "".join(generator.choices(letters, k=14000)) for letters in ("abcdefgh", "0123456789", "中国的天气", "-=*.")
    ]
    texts = [*runs, " " * 12000 + "a", *(f"one{chr(point)}two" for point in range(0x100, 0xD000, 23))]
    assert encoder.try_tokie(documents(5))
    assert all(map(np.array_equal, encoder(texts)[:2], encoder.vocabulary.encode(texts)))


@pytest.mark.parametrize("name", PUBLISHED)
def test_tokie_gives_the_same_ids_on_a_novel(name):
    pytest.importorskip("tokie")
    encoder, novel = Encoder(Vocabulary(from_hub(AutoTokenizer, name))), "\n".join(distinct_documents(1500))
    assert encoder.try_tokie(documents(5))
    for length in (22_000, 22_001, 22_002, 50_000, len(novel)):
        wanted = encoder.vocabulary.encode([novel[:length]])[0]
        assert np.array_equal(encoder.compact([novel[:length]], "<i4", segments=False)[0], wanted)


def test_a_long_document_takes_little_memory(tmp_path):
    text = "".join(documents(40_000))
    prepare(write_jsonl(tmp_path / "warm.jsonl", TEXTS), tmp_path / "warm", WORDPIECE)
    write_jsonl(tmp_path / "a.jsonl", [text])
    tracemalloc.start()
    prepare(tmp_path / "a.jsonl", tmp_path / "out", WORDPIECE, num_workers=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * len(text)


def test_the_tables_are_built_once_and_again_when_the_tokenizer_changes(corpus):
    tokenizer = AutoTokenizer.from_pretrained(corpus.path / "tokenizer")
    first = Vocabulary.of(tokenizer)
    assert Vocabulary.of(tokenizer) is first
    tokenizer.add_tokens(["新词"])
    assert len(Vocabulary.of(tokenizer)) == len(first) + 1


@pytest.mark.parametrize("padded", [False, True])
def test_rows_of_ids_give_the_corpus_of_their_text(tokenizer, padded, tmp_path):
    texts = documents(40)
    datasets.Dataset.from_dict(dict(tokenizer(texts, padding=padded))).save_to_disk(tmp_path / "saved")
    from_text = prepare(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "text", tokenizer)
    assert list(map(list, prepare(tmp_path / "saved", tmp_path / "ids", tokenizer))) == list(map(list, from_text))


def test_packed_rows_get_no_more_end_tokens_and_foreign_ids_are_refused(tmp_path):
    stream = np.concatenate(list(prepare(write_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "text", BPE)))[:6400]
    rows = [{"input_ids": row} for row in stream.reshape(-1, 64).tolist()]
    assert np.array_equal(np.concatenate(list(prepare([rows], tmp_path / "ids", BPE))), stream)
    with pytest.raises(InputError, match="beyond the vocabulary"):
        prepare([[{"input_ids": [5, 10**5]}]], tmp_path / "wrong", BPE)
