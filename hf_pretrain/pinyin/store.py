"""Text with its readings, written once to the cache and memory-mapped."""

import itertools
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import xxhash
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ..data.corpus.token_corpus import TokenCorpus
from ..data.corpus.token_files import holds_tokens
from ..data.formats.arrays import DiskArray
from ..data.held_out.texts import decode
from ..data.prepare.batches import batches_of
from ..data.workers import available_cores, ordered_map
from ..errors import InputError
from ..storage import cached, digest, read_json, write_json
from ..text.characters import HAN, code_points, kinds
from ..text.reading.documents import Documents, TextInputs
from ..text.reading.records import ReadOptions
from ..text.tokenization.vocabulary import Vocabulary
from . import lexicon
from .alphabet import Alphabet
from .readings import read

logger = logging.getLogger(__name__)

Part = Literal["all", "train", "held_out"]
BLOCK = 256
WORD_START = 1 << 15
READING = WORD_START - 1


class ReadingStore:
    """`points` has the documents with NUL around each. `marks` has for each character its reading, or 0 if it cannot
    be a label, plus `WORD_START`. `counts[b]` is the number of labels before block b, so the n-th is found quickly.
    """

    def __init__(
        self,
        data: TextInputs | TokenCorpus,
        tokenizer: PreTrainedTokenizerBase,
        alphabet: Alphabet,
        text_column: str,
        phrases: Mapping[str, list[int]],
        part: Part,
        every: int,
    ) -> None:
        source = _open(data, text_column)
        signature = source.signature() if isinstance(source, Documents) else source.fingerprint

        def build(folder: Path) -> None:
            texts = iter(source) if isinstance(source, Documents) else decode(source, Vocabulary.of(tokenizer))
            chosen = (text for n, text in enumerate(texts) if part == "all" or (n % every == 1) == (part == "held_out"))
            _write(folder, chosen, alphabet, phrases)

        inputs = signature, alphabet.fingerprint, lexicon.identity(), phrases, part, every
        folder = cached(f"pinyin/text-{digest(*inputs)}", build)
        self.points, self.marks = DiskArray.at(folder / "points", "<u4"), DiskArray.at(folder / "marks", "<u2")
        self.counts = DiskArray.at(folder / "counts", "<i8")
        facts = read_json(folder / "facts.json")
        self.labels, self.unusable, self.digest = facts["labels"], facts["unusable"], facts["digest"]
        if not self.labels:
            where = {"all": "", "train": " outside the held-out documents", "held_out": " in the held-out documents"}
            raise InputError(
                f"Found no Chinese character that the tokenizer has in {source}{where[part]}. Give Chinese text, in "
                "more than one document, and check --text_column and the tokenizer."
            )
        if self.unusable:
            logger.warning("%d Chinese character(s) lack a token or a reading, and are never labels.", self.unusable)


def _open(data: TextInputs | TokenCorpus, text_column: str) -> Documents | TokenCorpus:
    if isinstance(data, Documents | TokenCorpus):
        return data
    names = data if isinstance(data, list | tuple) else [data]
    if names and all(isinstance(name, str | os.PathLike) and holds_tokens(name) for name in names):
        return TokenCorpus([str(name) for name in names])
    return Documents(data, ReadOptions(text_column))


def _write(folder: Path, texts: Iterable[str], alphabet: Alphabet, phrases: Mapping[str, list[int]]) -> None:
    def mark(batch: list[str]) -> tuple[np.ndarray, np.ndarray]:
        text = "\0".join(batch) + "\0"
        points = code_points(text)
        readings, word_starts = read(text, phrases)
        return points, (readings * alphabet.can_label(points) | word_starts[:-1] * WORD_START).astype("<u2")

    folder.mkdir()
    state, unusable = xxhash.xxh3_128(), 0
    marked = ordered_map(mark, itertools.chain([[]], batches_of(texts)), available_cores())
    with (folder / "points").open("wb") as points_file, (folder / "marks").open("wb") as marks_file:
        for points, marks in tqdm(marked, "Finding readings", unit=" batches", delay=2):
            unusable += int(np.count_nonzero((kinds()[points] == HAN) & (marks & READING == 0)))
            for file, values in ((points_file, points), (marks_file, marks)):
                file.write(values.tobytes())
                state.update(values.tobytes())
    labels = 0
    with (folder / "marks").open("rb") as written, (folder / "counts").open("wb") as counts_file:
        while len(marks := np.frombuffer(written.read(BLOCK << 13), "<u2")):
            per_block = np.add.reduceat(marks & READING != 0, np.arange(0, len(marks), BLOCK), dtype=np.int64)
            counts_file.write((labels + np.cumsum(per_block) - per_block).astype("<i8").tobytes())
            labels += int(per_block.sum())
    write_json(folder / "facts.json", {"labels": labels, "unusable": unusable, "digest": state.hexdigest()})
