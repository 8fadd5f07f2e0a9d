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
from ...interfaces import Json
from ...storage import PathLike, digest
from ...text.reading.files import Selection, matches, once_each, select, walk
from ...text.reading.formats import format_of
from ...text.tokenization.vocabulary import Vocabulary, offsets_of
from ..formats.arrays import DocumentStarts, TokenFile
from ..formats.foreign import SUFFIXES, open_token_file
from .integrity import verify
from .manifest import is_prepared, open_shard, read_manifests

_SAMPLED_BLOCKS, _BLOCK = 64, 1 << 16
_SIDECARS = (".csv.gz", ".json")  # OLMo's spans, and the notes and tokenizers that lie beside token files.


class TokenCorpus:
    """Documents of token ids, memory-mapped.

        corpus = TokenCorpus("corpus/")
        print(len(corpus), corpus.num_tokens, corpus[0])

    A prepared document ends with the tokenizer's end token, as in Megatron. A file with no index of documents counts
    as one document.

    Args:
        path: A prepared corpus, a token file, a Megatron prefix, a folder, a glob, or a list of these.
        dtype: The type of the ids, such as "uint16". Needed only for a file that has no header or index.
    """

    def __init__(self, path: PathLike | Sequence[PathLike], dtype: DTypeLike | None = None) -> None:
        self._open(path, dtype, Selection())

    def _open(self, path: PathLike | Sequence[PathLike], dtype: DTypeLike | None, selection: Selection) -> None:
        names = [path] if isinstance(path, str | os.PathLike) else list(path)
        self.path = path
        self.files: list[TokenFile] = []
        self.manifests: dict[Path, Json] = {}
        for found in once_each((found for name in names for found in _locate(name, selection)), selection):
            if found.is_dir():
                for folder, manifest in read_manifests(found).items():
                    self.manifests[folder] = manifest
                    self.files += [open_shard(folder, shard) for shard in manifest["shards"]]
            else:
                self.files.append(open_token_file(found, dtype, trust_dtype=selection.literal))
        self.files = [file for file in self.files if file.tokens.length]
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
        for folder, manifest in self.manifests.items():
            made_by = manifest["tokenizer"]
            if vocabulary.fingerprint(made_by["size"]) != made_by["fingerprint"]:
                raise InputError(
                    f"{folder} was prepared with another tokenizer ({made_by['name']}, {made_by['size']:,} tokens). "
                    "Use that one, of which the corpus keeps a copy in tokenizer/, or prepare the text again."
                )
        for path, largest in self._largest_ids.items():
            if largest >= len(vocabulary):
                raise InputError(
                    f"{path} holds the id {largest:,}, beyond the vocabulary of {len(vocabulary):,} tokens. Name the "
                    "tokenizer that wrote it, and check --dtype."
                )

    @functools.cached_property
    def _largest_ids(self) -> dict[str, int]:
        foreign = (file for file in self.files if file.format != "hf_pretrain")
        return {one.tokens.path: max(int(block.max()) for block in _sample(one, len(self.files))) for one in foreign}


def open_corpus(paths: Sequence[PathLike], dtype: DTypeLike | None, selection: Selection) -> TokenCorpus:
    """A `TokenCorpus` of the files that `selection` chooses. The public constructor does not take one."""
    corpus = TokenCorpus.__new__(TokenCorpus)
    corpus._open(paths, dtype, selection)
    return corpus


def holds_tokens(name: PathLike, selection: Selection | None = None) -> bool:
    """Whether `name` stands for corpora or token files, and not for text. It cannot stand for both."""
    found = [item for path in _matches(name) for item in walk(path, selection or Selection(), is_prepared)]
    tokens = [path for path in found if _is_tokens(path)]
    text = [path for path in found if not _is_tokens(path) and format_of(path) and not path.name.endswith(_SIDECARS)]
    if tokens and text:
        raise InputError(f"{name} holds both tokens ({tokens[0]}) and text ({text[0]}). Choose one kind with a glob.")
    return bool(tokens)


def _locate(name: PathLike, selection: Selection) -> list[Path]:
    """Folders of prepared corpora, and token files. A file that is named directly may have any suffix."""
    paths = _matches(name)
    found = [item for path in paths for item in walk(path, selection, is_prepared) if _is_tokens(item)]
    found = found or [path for path in paths if path.is_file()]
    if not found:
        raise InputError(f"{name} holds no finished corpus and no token files. Run `hf-pretrain prepare` first.")
    return select(name, list(dict.fromkeys(found)), selection)


def _matches(name: PathLike) -> list[Path]:
    """A Megatron pair can be named by its prefix, or by either file."""
    paths = matches(f"{name}.bin" if Path(f"{name}.idx").exists() else name)
    return [
        path.with_suffix(".bin") if path.suffix == ".idx" and path.with_suffix(".bin").exists() else path
        for path in paths
    ]


def _is_tokens(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or path.is_dir()


def _starts(file: TokenFile) -> DocumentStarts:
    return (0,) if file.starts is None else file.starts


def _sample(file: TokenFile, among: int) -> list[np.ndarray]:
    """Evenly spaced blocks, which cover a small file whole. The more files there are, the fewer blocks each gives."""
    values, count = file.tokens.values, max(_SAMPLED_BLOCKS // among, 2)
    if len(values) <= count * _BLOCK:
        return [values]
    return [values[at : at + _BLOCK] for at in ((len(values) - _BLOCK) * n // (count - 1) for n in range(count))]


def _hash(blocks: list[np.ndarray]) -> str:
    state = xxhash.xxh3_128()
    for block in blocks:
        state.update(block.astype("<i4").tobytes())
    return state.hexdigest()
