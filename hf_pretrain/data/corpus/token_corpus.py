"""A corpus of tokens on disk: one that `prepare` made, or another tool's files."""

import bisect
import functools
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from ...errors import InputError
from ...remote.paths import AnyPath
from ...storage import PathLike, digest
from ...text.reading.files import Selection
from ...text.tokenization.vocabulary import Vocabulary, offsets_of
from ..formats.arrays import DocumentStarts, TokenFile
from ..formats.foreign import check_ids, check_written
from .integrity import verify
from .token_files import TokenFiles

_SAMPLED_BLOCKS, _BLOCK = 64, 1 << 16


class TokenCorpus:
    """Documents of token ids, memory-mapped.

        corpus = TokenCorpus("corpus/")
        print(len(corpus), corpus.num_tokens, corpus[0])

    A prepared document ends with the tokenizer's end token, as in Megatron. A file with no index of documents counts
    as one document. At a URL, each document is fetched when it is asked for.

    Args:
        path: A prepared corpus, a token file, a Megatron prefix, a folder, a glob, a URL of one, or a list of these.
        dtype: The type of the ids, such as "uint16". Needed only for a file that has no header or index.
    """

    def __init__(self, path: PathLike | Sequence[PathLike], dtype: DTypeLike | None = None) -> None:
        self._open(TokenFiles([path] if isinstance(path, str | os.PathLike) else list(path), dtype, Selection()), path)

    def _open(self, source: TokenFiles, path: PathLike | Sequence[PathLike]) -> None:
        self.source, self.path, self.manifests = source, path, source.manifests
        self.index_folder = Path("windows")  # Where its sentence windows are kept: in the cache, unless it is absolute.
        self.files = [file for file in map(source.open, source.sizes) if file.tokens.length]
        if not self.files:
            raise InputError(f"{path} holds no tokens. Check that the job which wrote it has finished.")
        self.token_offsets = offsets_of([file.tokens.length for file in self.files])
        self.num_tokens = int(self.token_offsets[-1])
        self._document_offsets = offsets_of([len(_starts(file)) for file in self.files]).tolist()

    def __len__(self) -> int:
        return self._document_offsets[-1]

    def __getitem__(self, document: int) -> np.ndarray:
        document = range(len(self))[operator.index(document)]
        number = bisect.bisect_right(self._document_offsets, document) - 1
        first, last = (self.document_start(index) - self.token_offsets[number] for index in (document, document + 1))
        return self.files[number].tokens.values[first:last].astype(np.int64)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"TokenCorpus({str(self.path)!r}: {len(self):,} documents, {self.num_tokens:,} tokens)"

    def document_start(self, document: int) -> int:
        """Where a document starts among all the corpus's tokens. `len(self)` gives their end."""
        if document == len(self):
            return self.num_tokens
        number = bisect.bisect_right(self._document_offsets, document) - 1
        return int(self.token_offsets[number]) + _starts(self.files[number])[document - self._document_offsets[number]]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the content only. Another tool's file is sampled: reading it all could take hours."""
        verify(self.manifests, every_byte=False)  # The digests below must be those of the files.
        shards = [shard["digest"] for manifest in self.manifests.values() for shard in manifest["shards"]]
        foreign = [file for file in self.files if file.format != "hf_pretrain"]
        return digest(shards, [[file.tokens.length, _hash(_sample(file, len(foreign)))] for file in foreign])

    def check_tokenizer(self, vocabulary: Vocabulary) -> None:
        """Refuse a tokenizer that did not make these ids, as far as we can detect that."""
        self.source.check_tokenizer(vocabulary)
        for path, largest in self._largest_ids.items():
            check_ids(path, np.array([largest]), len(vocabulary))

    def check_every_id(self, vocabulary: Vocabulary) -> None:
        """Read all of other tools' files, which have no digests."""
        for file in (file for file in self.files if file.format != "hf_pretrain"):
            check_ids(file.tokens.path, file.tokens.values, len(vocabulary))
            check_written(file.tokens.path, file.tokens.values)

    @functools.cached_property
    def _largest_ids(self) -> dict[str | AnyPath, int]:
        foreign = (file for file in self.files if file.format != "hf_pretrain")
        return {one.tokens.path: max(int(block.max()) for block in _sample(one, len(self.files))) for one in foreign}


def open_corpus(source: TokenFiles) -> TokenCorpus:
    """Files at a URL are downloaded first."""
    corpus = TokenCorpus.__new__(TokenCorpus)
    corpus._open(source.downloaded(), source.name)
    return corpus


def _starts(file: TokenFile) -> DocumentStarts:
    return (0,) if file.starts is None else file.starts


def _sample(file: TokenFile, among: int) -> list[np.ndarray]:
    """Evenly spaced blocks, which cover a small file whole. The more files there are, the fewer blocks each gives."""
    values, count = file.tokens.values, max(_SAMPLED_BLOCKS // among, 2)
    if len(values) <= count * _BLOCK:
        return [values[:]]
    return [values[at : at + _BLOCK] for at in ((len(values) - _BLOCK) * n // (count - 1) for n in range(count))]


def _hash(blocks: list[np.ndarray]) -> str:
    state = xxhash.xxh3_128()
    for block in blocks:
        state.update(block.astype("<i4").tobytes())
    return state.hexdigest()
