import gzip
import io
import struct

import numpy as np
import pytest

from hf_pretrain import InputError, MemmapDataset, TokenCorpus
from hf_pretrain.data.corpus.token_files import holds_tokens
from hf_pretrain.data.formats.megatron import index_bytes

from ...parts import make_tokenizer

IDS = np.array([11, 12, 13, 14, 15])
APART, JOINED = [[11, 12, 13], [14, 15]], [[11, 12, 13, 14, 15]]
# What Megatron's own writer makes of documents of three and two uint16 tokens.
INDEX = bytes.fromhex(
    "4d4d49444944580000 0100000000000000 08 0200000000000000 0300000000000000 03000000 02000000 "
    "0000000000000000 0600000000000000 0000000000000000 0100000000000000 0200000000000000"
)
SHORT, WIDE = IDS.astype("<u2").tobytes(), IDS.astype("<u4").tobytes()
ENDS = struct.pack("<2Q", 3, 5)


def llmc(magic, version):
    return struct.pack("<3i", magic, version, 5).ljust(1024, b"\0")


def npy(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


FORMATS = {
    "megatron": ({"a.bin": SHORT, "a.idx": INDEX}, None, APART),
    "megatron multimodal": ({"a.bin": SHORT, "a.idx": INDEX + b"\0\0"}, None, APART),
    "llm.c": ({"a.bin": llmc(20240520, 1) + SHORT}, None, JOINED),
    "llm.c llama": ({"a.bin": llmc(20240801, 7) + WIDE}, None, JOINED),
    "datatrove": ({"a.ds": SHORT, "a.ds.index": ENDS, "a.ds.metadata": b"gpt2|2\n5\n5 T"}, None, APART),
    "datatrove index": ({"a.ds": WIDE, "a.ds.index": ENDS}, None, APART),
    "datatrove unnamed": ({"a.ds": WIDE, "a.ds.metadata": b"Unknown Tokenizer|4|4\n5\n5 T"}, None, JOINED),
    "numpy": ({"a.npy": npy(IDS)}, None, JOINED),
    "olmo": ({"a.npy": WIDE, "a.csv.gz": gzip.compress(b"0,3,x,y\n3,5,x,y\n")}, "uint32", APART),
    "nanogpt": ({"a.bin": SHORT}, np.uint16, JOINED),
    "int32": ({"a.bin": WIDE}, "int32", JOINED),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder / next(iter(files))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_opens_in_place_and_not_when_truncated(name, tmp_path):
    files, dtype, expected = FORMATS[name]
    path = write(tmp_path, files)
    for source in (path, tmp_path, tmp_path / "a.*"):
        assert [document.tolist() for document in TokenCorpus(source, dtype)] == expected
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated"):
        TokenCorpus(path, dtype)


def test_we_write_megatrons_index():
    assert index_bytes(np.array([3, 2]), "<u2") == INDEX


@pytest.mark.parametrize(
    ("files", "dtype", "message"),
    [
        ({"a.bin": SHORT}, None, "--dtype"),
        ({"a.bin": np.arange(100, 200, dtype="<u2").tobytes()}, "int32", "narrower"),
        ({"a.bin": np.arange(100, 200, dtype="<u4").tobytes()}, "uint16", "wider"),
        ({"a.npy": npy(IDS)}, "uint16", "int64"),
        ({"a.npy": npy(IDS * 0.5)}, None, "integers"),
        ({"a.npy": npy(np.array([{}]))}, None, "objects"),
        ({"a.bin": llmc(20240522, 1) + SHORT}, "uint16", "not one of training tokens"),
        ({"a.bin": SHORT, "a.idx": INDEX[:17] + b"\x06" + INDEX[18:]}, None, "code 6"),
        ({"a.bin": SHORT, "a.idx": b"TNTIDX\0\0" + INDEX}, None, "TNTIDX"),
        ({"a.bin": SHORT, "a.idx": INDEX[:-8]}, None, "its header says"),
        ({"a.bin": SHORT}, "float32", "cannot hold"),
        ({"a.bin": b""}, "int32", "no tokens"),
    ],
)
def test_a_mismatch_raises_at_open(files, dtype, message, tmp_path):
    with pytest.raises(InputError, match=message):
        TokenCorpus(write(tmp_path, files), dtype)


def test_ids_beyond_the_vocabulary_are_refused(tmp_path):
    path = write(tmp_path, {"a.npy": npy(IDS * 1000)})
    with pytest.raises(InputError, match="beyond the vocabulary"):
        MemmapDataset(path, 4, tokenizer=make_tokenizer("bpe"))


def test_sentences_of_a_bare_file_are_found_from_its_ids(corpus, tmp_path):
    np.concatenate(list(corpus)).astype("<i4").tofile(tmp_path / "a.bin")
    bare = MemmapDataset(tmp_path / "a.bin", 64, "int32", "sentences", tokenizer=make_tokenizer("wordpiece"))
    assert list(bare) == list(MemmapDataset(corpus, 64, split="sentences"))


def test_a_real_megatron_file(real_data):
    corpus = TokenCorpus(real_data / "megatron")
    assert (len(corpus), corpus.num_tokens, sum(map(len, corpus))) == (100, 5945, 5945)


def test_a_folder_of_text_and_tokens_is_not_guessed_at(tmp_path):
    assert holds_tokens(write(tmp_path, {"labels.npy": npy(IDS), "a.jsonl": b""})) and not holds_tokens(
        tmp_path / "*.jsonl"
    )
    with pytest.raises(InputError, match="both tokens"):
        holds_tokens(tmp_path)


BODY = np.random.default_rng(0).integers(5, 400, 3000).astype("<u2").tobytes()
HEADERS = {
    "magic": b"TOKN\x01\x02\x03\x04",
    "padded": struct.pack("<2i", 278895051, 3).ljust(1024, b"\0"),
    "count": struct.pack("<Q", 3000),
    "version and count": struct.pack("<4I", 7, 1, 3000, 2),
    "safetensors": struct.pack("<Q", 8) + b'{"a": 1}',
}


@pytest.mark.parametrize("name", HEADERS)
def test_an_unknown_header_does_not_become_tokens(name, tmp_path):
    assert TokenCorpus(write(tmp_path, {"a.bin": BODY}), "uint16").num_tokens == 3000
    with pytest.raises(InputError, match="header that we do not know"):
        TokenCorpus(write(tmp_path, {"a.bin": HEADERS[name] + BODY}), "uint16")


def test_a_folder_gives_only_its_train_split(tmp_path, caplog):
    write(tmp_path, {"train.bin": BODY, "val.bin": SHORT})
    assert TokenCorpus(tmp_path, "uint16").num_tokens == 3000 and "val.bin" in caplog.text
    assert TokenCorpus(sorted(tmp_path.iterdir()), "uint16").num_tokens == 3005


def test_olmos_spans_are_parsed_once(tmp_path, monkeypatch):
    for number in range(8):
        write(tmp_path, {f"{number}.npy": WIDE, f"{number}.csv.gz": gzip.compress(b"0,3,x,y\n3,5,x,y\n")})
    TokenCorpus(tmp_path, "uint32")
    monkeypatch.delattr(np, "loadtxt")
    assert [document.tolist() for document in TokenCorpus(tmp_path, "uint32")] == APART * 8
