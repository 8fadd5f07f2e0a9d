"""For a model that reads characters: text as a corpus of code points, so that it can be split like any other."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from ...errors import InputError
from ...remote.paths import AnyPath
from ...storage import cached, digest
from ...text.characters import code_points, text_of
from ...text.reading.documents import Documents
from ...text.reading.files import Selection
from ...text.reading.records import NamedInput
from ...text.tokenization.vocabulary import Vocabulary
from ..corpus.token_corpus import TokenCorpus, open_corpus
from ..corpus.token_files import TokenFiles
from ..formats.arrays import DiskArray, TokenFile
from ..prepare.batches import batches_of
from .spans import Spans

SEPARATOR = 0
_BLOCK = 1 << 20


class _CodePointFiles(TokenFiles):
    def open(self, path: AnyPath) -> TokenFile:
        """We wrote it, so it has no header, whatever its first characters look like."""
        return TokenFile("bare array", DiskArray.at(path, "uint32"))


def as_code_points(source: Documents | TokenCorpus, vocabulary: Vocabulary) -> TokenCorpus:
    def build(path: Path) -> None:
        with path.open("wb") as file:
            for batch in batches_of(source if isinstance(source, Documents) else decode(source, vocabulary)):
                file.write(code_points("\0".join(batch) + "\0").tobytes())
            if not file.tell():
                raise InputError(f"Found no text in {source}: it is empty. Check the files and --text_column.")

    key = source.signature() if isinstance(source, Documents) else [source.fingerprint, vocabulary.fingerprint()]
    corpus = open_corpus(_CodePointFiles([cached(f"characters/{digest(key)}.bin", build)], "uint32", Selection()))
    corpus.path = str(source) if isinstance(source, Documents) else source.path
    return corpus


class Texts(NamedInput):
    """The documents in some `spans` of a corpus of code points."""

    def __init__(self, corpus: TokenCorpus, spans: Spans) -> None:
        self.corpus = corpus
        self.spans = spans
        self._fingerprint = digest(corpus.files[0].tokens.path, spans)  # As a `datasets` object has.

    @classmethod
    def of_documents(cls, corpus: TokenCorpus) -> Self:
        """Of an excerpt, in which a piece of a document ends with no separator."""
        return cls(corpus, list(itertools.pairwise(map(corpus.document_start, range(len(corpus) + 1)))))

    def __str__(self) -> str:
        return str(self.corpus.path)

    def __iter__(self) -> Iterator[str]:
        values = self.corpus.files[0].tokens.values
        blocks = (
            text_of(values[at : min(at + _BLOCK, stop)].astype("<u4")) + "\0" * (at + _BLOCK >= stop)
            for start, stop in self.spans
            for at in range(start, stop, _BLOCK)
        )
        return filter(None, _between_nuls(blocks))


def _between_nuls(blocks: Iterable[str]) -> Iterator[str]:
    parts: list[str] = []
    for block in blocks:
        first, *rest = block.split("\0")
        parts.append(first)
        if rest:
            yield from ("".join(parts), *rest[:-1])
            parts = rest[-1:]


def decode(corpus: TokenCorpus, vocabulary: Vocabulary) -> Iterator[str]:
    corpus.check_tokenizer(vocabulary)
    spellings, offsets = vocabulary.spellings
    pieces = np.array([spellings[a:b].tobytes().decode() or "\0" for a, b in itertools.pairwise(offsets)], object)
    for file in corpus.files:  # End tokens separate the documents, so a file with no index works too.
        rest = ""
        for at in range(0, file.tokens.length, 1 << 20):
            *whole, rest = (rest + "".join(pieces[file.tokens.values[at : at + (1 << 20)]])).split("\0")
            whole, rest = ([*whole, rest], "") if len(rest) > 1 << 22 else (whole, rest)
            yield from filter(None, map(str.strip, whole))
        yield from filter(None, [rest.strip()])
