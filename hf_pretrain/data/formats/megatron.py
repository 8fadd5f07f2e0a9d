"""Megatron's `.bin` and `.idx`, which is also the format of our own shards."""

import dataclasses
import struct

import numpy as np

from ...errors import InputError
from ...remote.paths import AnyPath
from ...text.tokenization.vocabulary import offsets_of
from .arrays import DiskArray, TokenFile

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, dtype code, sequences, documents + 1.
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Codes 6 and 7 are floats.


@dataclasses.dataclass(frozen=True)
class _Starts:
    first_sequences: DiskArray
    byte_offsets: DiskArray
    tokens: DiskArray

    def __len__(self) -> int:
        return self.first_sequences.length - 1

    def __getitem__(self, document: int) -> int:
        sequence = int(self.first_sequences.values[document])
        if sequence == self.byte_offsets.length:
            return self.tokens.length
        return int(self.byte_offsets.values[sequence]) // self.tokens.values.itemsize


def dtype_for(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<i4"


def index_bytes(lengths: np.ndarray, dtype: str) -> bytes:
    """The `.idx` of documents that are one sequence each."""
    code = next(code for code, name in _DTYPES.items() if name == dtype)
    offsets = offsets_of(lengths)[:-1] * np.dtype(dtype).itemsize
    tables = lengths.astype("<i4"), offsets.astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8")
    header = _HEADER.pack(_MAGIC, 1, code, len(lengths), len(lengths) + 1)
    return header + b"".join(table.tobytes() for table in tables)


def lengths_in(index: bytes) -> np.ndarray:
    return np.frombuffer(index, "<i4", _HEADER.unpack_from(index)[3], _HEADER.size).astype(np.int64)


def open_megatron(data: AnyPath, index: AnyPath) -> TokenFile:
    with index.open("rb") as file:
        header = file.read(_HEADER.size)
    if not header.startswith(_MAGIC) or len(header) < _HEADER.size:
        kind = "fairseq's old TNTIDX format" if header.startswith(b"TNTIDX") else "not a whole Megatron index"
        raise InputError(f"{index} is {kind}. Write the pair again in Megatron's mmap format, or prepare the text.")
    _, version, code, sequences, num_document_offsets = _HEADER.unpack(header)
    if version != 1 or code not in _DTYPES:
        raise InputError(
            f"{index} has version {version} and dtype code {code}; only version 1 with integer tokens can be read. "
            "Write the pair again with int32 or uint16 tokens."
        )
    size = _HEADER.size + 12 * sequences + 8 * num_document_offsets
    if index.stat().st_size not in (size, size + sequences):  # Multimodal files add a mode per sequence.
        raise InputError(f"{index} has {index.stat().st_size} bytes where its header says {size}. Copy it again.")
    if not data.exists():
        raise InputError(f"{index} has no {data.name} beside it. Copy both files.")

    lengths = DiskArray.at(index, "<i4", _HEADER.size, sequences)
    offsets = DiskArray.at(index, "<i8", _HEADER.size + 4 * sequences, sequences)
    first_sequences = DiskArray.at(index, "<i8", _HEADER.size + 12 * sequences, num_document_offsets)
    expected = int(offsets.values[-1]) + int(lengths.values[-1]) * np.dtype(_DTYPES[code]).itemsize if sequences else 0
    if data.stat().st_size != expected:
        raise InputError(
            f"{data} has {data.stat().st_size} bytes where {index.name} describes {expected}: it is truncated, or the "
            "two do not belong together. Copy both again."
        )
    if not num_document_offsets or first_sequences.values[0] != 0 or first_sequences.values[-1] != sequences:
        raise InputError(f"The documents of {index} do not cover its {sequences} sequences. Write the pair again.")
    tokens = DiskArray.at(data, _DTYPES[code])
    return TokenFile("Megatron", tokens, _Starts(first_sequences, offsets, tokens))
