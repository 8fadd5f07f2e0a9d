import copy
import errno
import json
import shutil

import numpy as np
import pytest

from hf_pretrain import InputError, MemmapDataset, TokenCorpus, prepare
from hf_pretrain.cli import main
from hf_pretrain.data.prepare.shards import ShardWriter
from hf_pretrain.text.tokenization.unknown import add_unknown_characters

from ...parts import counting_tokenizer, documents, make_tokenizer, write_jsonl

WORDPIECE = make_tokenizer("wordpiece")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_documents_are_stored_whole_with_one_end_token(tokenizer, text_file, tmp_path, small_shards):
    corpus = prepare(text_file, tmp_path, tokenizer)
    end = tokenizer.eos_token_id or tokenizer.sep_token_id
    expected = [[*ids, end] for ids in tokenizer(documents(240), add_special_tokens=False).input_ids]
    assert [document.tolist() for document in corpus] == expected
    assert corpus.num_tokens == sum(map(len, expected)) and len(corpus.files) > 2
    assert TokenCorpus(tmp_path / "shard-00000")[0].tolist() == expected[0]  # As a Megatron prefix.


def test_the_bytes_do_not_depend_on_the_workers(text_file, tmp_path, small_shards):
    for workers in (1, 3):
        prepare(text_file, tmp_path / str(workers), WORDPIECE, num_workers=workers)
    assert files(tmp_path / "1") == files(tmp_path / "3")


def test_after_a_full_disk_it_goes_on_from_the_last_finished_shard(text_file, tmp_path, small_shards, monkeypatch):
    prepare(text_file, tmp_path / "whole", WORDPIECE)
    append, written = ShardWriter._append, []

    def failing(self, suffix, data):
        append(self, suffix, data)
        if len(self.shards) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ShardWriter, "_append", failing)
    with pytest.raises(InputError, match="disk .* is full"):
        prepare(text_file, tmp_path / "cut", WORDPIECE)
    with pytest.raises(InputError, match="not finished"):
        TokenCorpus(tmp_path / "cut")
    monkeypatch.setattr(
        ShardWriter, "_append", lambda self, *rest: (written.append(len(self.shards)), append(self, *rest))
    )
    prepare(text_file, tmp_path / "cut", WORDPIECE)
    assert min(written) == 2 and files(tmp_path / "cut") == files(tmp_path / "whole")


@pytest.mark.parametrize("copies", [1, 3])
def test_parts_open_as_one_corpus_once_all_are_there(copies, text_file, corpus, tmp_path, small_shards):
    inputs = [str(shutil.copy(text_file, tmp_path / f"{number}.jsonl")) for number in range(copies)]
    words = ["prepare", *inputs, "--tokenizer", str(corpus.path / "tokenizer"), "--output", str(tmp_path / "out")]
    main([*words, "--shard", "1/2"])
    for folder in (tmp_path / "out", tmp_path):
        with pytest.raises(InputError, match=r"i in \[0\]"):
            TokenCorpus(folder)
    main([*words, "--shard", "0/2"])
    assert sorted(map(tuple, TokenCorpus(tmp_path / "out"))) == sorted(list(map(tuple, corpus)) * copies)


def test_a_corpus_is_reused_and_never_replaced_unasked(tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", documents(5))
    prepare(text, tmp_path / "out", WORDPIECE)
    stamp = (tmp_path / "out/shard-00000.bin").stat().st_mtime_ns
    prepare(text, tmp_path / "out", WORDPIECE)
    write_jsonl(text, documents(7))
    with pytest.raises(InputError, match="--overwrite"):
        prepare(text, tmp_path / "out", WORDPIECE)
    (tmp_path / "bad.jsonl").write_text("{")
    with pytest.raises(InputError, match="line 1"):
        prepare(tmp_path / "bad.jsonl", tmp_path / "out", WORDPIECE, overwrite=True)
    assert (tmp_path / "out/shard-00000.bin").stat().st_mtime_ns == stamp and len(TokenCorpus(tmp_path / "out")) == 5
    assert len(prepare(text, tmp_path / "out", WORDPIECE, overwrite=True)) == 7


def test_the_dtype_holds_the_vocabulary(tmp_path):
    corpus = prepare(write_jsonl(tmp_path / "a.jsonl", ["w69999 w200"]), tmp_path / "out", counting_tokenizer(70_000))
    assert corpus[0].tolist() == [69999, 200, 3]


def test_another_tokenizer_is_refused_and_an_extended_one_is_not(corpus):
    with pytest.raises(InputError, match="another tokenizer"):
        MemmapDataset(corpus, 16, tokenizer=make_tokenizer("bpe"))
    extended = copy.deepcopy(WORDPIECE)
    extended.add_special_tokens({"extra_special_tokens": ["<new>"]})
    assert len(MemmapDataset(corpus, 16, tokenizer=extended))


def test_unknown_characters_are_listed_and_can_be_added(tmp_path, caplog):
    texts = ["今天…天气…很好 Zeal aZ"]
    text = write_jsonl(tmp_path / "a.jsonl", texts)
    prepare(text, tmp_path / "before", WORDPIECE)
    assert "… (2)" in caplog.text and "--add_unknown_characters" in caplog.text
    extended = copy.deepcopy(WORDPIECE)
    add_unknown_characters(extended, texts)
    assert WORDPIECE.get_vocab().items() <= extended.get_vocab().items()
    assert extended.unk_token_id not in prepare(text, tmp_path / "after", extended)[0]


@pytest.mark.parametrize("name", ["manifest.json", "shard-00000.bin", "shard-00000.idx", "shard-00000.boundaries"])
def test_a_damaged_corpus_does_not_open(name, corpus, tmp_path):
    path = shutil.copytree(corpus.path, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError):
        TokenCorpus(tmp_path / "copy")
    path.unlink()
    with pytest.raises(InputError):
        TokenCorpus(tmp_path / "copy")


def test_a_moved_corpus_is_the_same_and_a_newer_format_is_refused(corpus, tmp_path):
    folder = shutil.copytree(corpus.path, tmp_path / "copy")
    assert TokenCorpus(folder).fingerprint == corpus.fingerprint and np.array_equal(
        TokenCorpus(folder)[-1], corpus[239]
    )
    (folder / "manifest.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="version 2.*Upgrade"):
        TokenCorpus(folder)
