"""Gather the sketches of a corpus on disk, and make its report from them."""

import collections
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm.auto import tqdm

from ...interfaces import Json
from ...text.display import readable
from ...text.tokenization.vocabulary import Vocabulary
from ..corpus.concatenated import Blocks, ConcatenatedTokens
from ..corpus.token_corpus import TokenCorpus
from ..formats.arrays import AppendedFiles
from ..workers import available_cores, ordered_map
from .copies import Copies, blocks_of, find_copies
from .sketches import EXAMPLE_CHARS, EXAMPLES, Sketches, sketch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CANDIDATE_LINES = 1000
_LINES_SHOWN = 5


class Survey:
    """Collects the sketches of all documents, in order. `state` is what `save` returned."""

    def __init__(self, folder: Path, state: Json | None = None) -> None:
        state = state or {}
        self._files = AppendedFiles(folder, state.get("files"))
        self._counts = collections.Counter[str](state.get("counts", {}))
        self._garbled: list[str] = state.get("garbled", [])
        # For the hash of a line that some batch had twice: how many did, its text and its bytes.
        self._lines: dict[int, tuple[int, str, int]] = {key: tuple(rest) for key, *rest in state.get("lines", [])}
        self.add(sketch([]))

    def add(self, batch: Sketches) -> None:
        self._files.append("sketches", batch.documents)
        self._files.append("lines", batch.lines)
        self._counts.update(batch.counts, documents=len(batch.documents))
        self._garbled = (self._garbled + batch.garbled)[:EXAMPLES]
        for key, text, size in batch.repeated:
            self._lines[key] = (self._lines.get(key, (0,))[0] + 1, text, size)
        if len(self._lines) > 2 * _CANDIDATE_LINES:
            self._lines = dict(sorted(self._lines.items(), key=lambda item: -item[1][0])[:_CANDIDATE_LINES])

    def save(self) -> Json:
        lines = [[key, *rest] for key, rest in self._lines.items()]
        return {"files": self._files.save(), "counts": self._counts, "garbled": self._garbled, "lines": lines}

    def find_copies(self) -> Copies:
        self._files.save()
        return find_copies(self._files.folder / "sketches")

    def report(self, copies: Copies, quote: "Quotes") -> Json:
        counts, lines = self._counts, self._count_lines()
        # A line that occurs only a few times may come from a duplicated document.
        boilerplate_bytes = sum(times * size for times, _, size in lines if times >= 10)
        return {
            "documents": counts["documents"],
            "duplicates": copies.exact,
            "duplicate_examples": [[times, quote(number)] for times, number in copies.commonest],
            "near_duplicates": copies.near,
            "near_duplicate_examples": [quote.difference(*pair) for pair in copies.pairs],
            "repeated_lines": [[times, text] for times, text, _ in lines[:_LINES_SHOWN]],
            "repeated_line_share": boilerplate_bytes / max(counts["bytes"], 1),
            "garbled": counts["garbled"],
            "garbled_examples": self._garbled,
            "marks": {name[5:]: count for name, count in sorted(counts.items()) if name.startswith("mark ")},
        }

    def _count_lines(self) -> list[tuple[int, str, int]]:
        keys = np.array(sorted(self._lines), np.uint64)
        times = np.zeros(len(keys), np.int64)
        for _, block in blocks_of(self._files.folder / "lines", keys.dtype):
            block.sort()
            times += np.searchsorted(block, keys, "right") - np.searchsorted(block, keys)
        counted = ((count, *self._lines[key][1:]) for key, count in zip(keys.tolist(), times.tolist(), strict=True))
        return sorted(counted, reverse=True)


class Quotes:
    """The start of a document, by its number. `starts` gives each document's first token, and the end of the last."""

    def __init__(
        self, tokens: ConcatenatedTokens, starts: Callable[[int], int], tokenizer: "PreTrainedTokenizerBase | None"
    ) -> None:
        self._tokens, self._starts, self._tokenizer = tokens, starts, tokenizer

    def __call__(self, document: int) -> str:
        return self._text(self._ids(document, 2 * EXAMPLE_CHARS))

    def difference(self, one: int, other: int) -> list[str]:
        """Both documents, from a little before where they differ."""
        first, second = self._ids(one, 1 << 16), self._ids(other, 1 << 16)
        shared = min(len(first), len(second))
        at = max(int(np.append(first[:shared] != second[:shared], True).argmax()) - 12, 0)
        return [self._text(ids[at : at + 2 * EXAMPLE_CHARS]) for ids in (first, second)]

    def _ids(self, document: int, most: int) -> np.ndarray:
        start = self._starts(document)
        return self._tokens.read(start, min(self._starts(document + 1) - start, most))[0]

    def _text(self, ids: np.ndarray) -> str:
        return readable(self._tokenizer, ids, EXAMPLE_CHARS) if self._tokenizer else " ".join(map(str, ids[:12]))


def stored_report(corpus: TokenCorpus) -> Json | None:
    """The report that `prepare` stored, if the corpus is the output of a single job."""
    whole = len(corpus.manifests) == 1 and all(file.format == "hf_pretrain" for file in corpus.files)
    return next(iter(corpus.manifests.values())).get("report") if whole else None


def report_from_ids(corpus: TokenCorpus, tokenizer: "PreTrainedTokenizerBase | None", max_tokens: int) -> Json:
    """The report on a corpus's first tokens. It cannot show what tokenizing lost, such as WordPiece's line ends."""
    vocabulary = Vocabulary.of(tokenizer) if tokenizer else None
    blocks = Blocks(corpus, vocabulary.separator if vocabulary else None)
    spans = list(itertools.takewhile(lambda span: span[0] < max_tokens, blocks.spans()))

    def sketch_block(span: tuple[int, int]) -> tuple[np.ndarray, Sketches]:
        tokens, offsets = blocks.read(*span)
        return span[0] + offsets[:-1], sketch(list(_texts(tokens, offsets, vocabulary)))

    with tempfile.TemporaryDirectory() as folder:
        survey, files = Survey(Path(folder)), AppendedFiles(Path(folder))
        sketched = ordered_map(sketch_block, spans, available_cores())
        for starts, sketches in tqdm(sketched, "Surveying", len(spans), unit="M tokens", delay=2):
            survey.add(sketches)
            files.append("starts", starts)
        files.append("starts", np.array([spans[-1][1]]))
        quotes = Quotes(blocks.tokens, np.memmap(Path(folder, "starts"), np.int64, "r").item, tokenizer)
        report = survey.report(survey.find_copies(), quotes)
        del quotes  # NFS cannot delete a folder while a file in it is mapped.
    return report | {"share_read": spans[-1][1] / corpus.num_tokens}


def _texts(tokens: np.ndarray, offsets: np.ndarray, vocabulary: Vocabulary | None) -> Iterator[str]:
    if vocabulary is not None:
        return vocabulary.spell(tokens, offsets)
    return (",".join(map(str, tokens[start:stop].tolist())) for start, stop in itertools.pairwise(offsets))
