"""What one document of a plain text file is, for `--document_unit auto`. The start of the file's own text decides."""

import itertools
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from typing import IO, Literal

from ...remote.paths import AnyPath
from .formats import unpacked

Unit = Literal["line", "block", "file", "marked"]
DESCRIPTIONS: dict[Unit, str] = {
    "line": "a document on each line",
    "block": "documents between blank lines",
    "file": "one document in each file",
    "marked": "documents between end tokens",
}

_HEAD = 1 << 17
# The end tokens of the well-known tokenizers, and of those that we train.
_END_TOKEN = re.compile(r"</s>|\[(SEP|EOS)\]|<[|｜]?(eos|eod|end.?of.?(text|sentence))[|｜]?>", re.IGNORECASE)
_MARKDOWN = re.compile(r"#{1,6} \S|```")
_CHAPTER = re.compile(  # A heading, and not a sentence that begins like one.
    r"\s*((?i:chapter\s+(\d+|[ivxlc]+|one|two|three))\b(?!,? [a-z]).{0,60}"
    r"|第[\d一二三四五六七八九十百千零〇]+[章回][^。]{0,60})$"
)
_INDENT = re.compile("\u3000|\t|  ")
_SPEECH = re.compile(r'[“‘「『]|"[^"]+[,.?!]" ')
_SENTENCE_END = re.compile(r"(?:[。！？।۔]|[.!?](?=\W*(?:\s|$)))[\W_]*")
_MOST_LINES_FOR_ONE_MARK = 100  # Among more, it may be a stray one.
_LONGEST_PARAGRAPH = 1000  # In bytes, of the median line.
_WRAP_WIDTHS = range(20, 161)
_MOST_PARAGRAPHS = 30  # In the mean block. With more, its blank lines are only documents that came out empty.


def is_end_mark(line: str, end_token: str | None) -> bool:
    """Whether a line holds only an end token: a well-known one, or the tokenizer's own."""
    return (mark := line.strip()) == end_token or bool(_END_TOKEN.fullmatch(mark))


def choose_unit(path: AnyPath, file: IO[str], end_token: str | None) -> Unit:
    lines = [line.rstrip() for line in file.read(_HEAD).removeprefix("\ufeff").split("\n")]
    filled = list(filter(None, lines))
    marks = sum(is_end_mark(line, end_token) for line in filled)
    if marks > 1 or (marks and len(filled) < _MOST_LINES_FOR_ONE_MARK):
        return "marked"
    if unpacked(path).suffix.lower() == ".md":
        return "file"
    if len(filled) < 2 or statistics.median(len(line.encode(errors="replace")) for line in filled) > _LONGEST_PARAGRAPH:
        return "line"
    if _is_wrapped(lines) or _has_headings(filled):
        return "file"
    if _has_blocks(lines):
        return "block"
    is_spaced = len(filled) >= 20 and len(lines) >= 1.9 * len(filled)
    has_paragraphs = _share(filled, _INDENT.match) >= 0.5 or (is_spaced and _share(filled, _SPEECH.match) >= 0.15)
    return "file" if has_paragraphs else "line"


def _is_wrapped(lines: Sequence[str]) -> bool:
    """Many lines stop in the middle of a sentence, at the same width, and the next line goes on."""
    filled = list(filter(None, lines))
    width = statistics.quantiles(map(len, filled), n=10, method="inclusive")[-1]
    followed = [line for line, following in itertools.pairwise(lines) if line and following]
    broken = sum(0.8 * width <= len(line) <= 1.1 * width and _is_unfinished(line) for line in followed)
    has_ends = _share(filled, _is_unfinished) <= 0.98  # Titles and log lines never end in a full stop.
    return round(width) in _WRAP_WIDTHS and broken >= max(0.4 * len(followed), 3) and has_ends


def _has_headings(filled: Sequence[str]) -> bool:
    """Those of Markdown, or of a book's chapters."""
    markdown = sum(bool(_MARKDOWN.match(line)) for line in filled)
    chapters = sum(bool(_CHAPTER.match(line)) for line in filled)
    return max(2, 0.02 * len(filled)) <= markdown < len(filled) or 2 <= chapters < len(filled)


def _has_blocks(lines: Sequence[str]) -> bool:
    """Blank lines set off groups of sentences or of paragraphs."""
    sizes = [len(list(group)) for is_filled, group in itertools.groupby(lines, bool) if is_filled]
    if len(sizes) < 3 or statistics.mean(sizes) < 1.5:
        return False
    return statistics.mean(sizes) <= _MOST_PARAGRAPHS or _share(list(filter(None, lines)), _is_one_sentence) >= 0.7


def _is_unfinished(line: str) -> bool:
    return unicodedata.category(line[-1])[0] in "LMN" or line[-1] in ",，、-"


def _is_one_sentence(line: str) -> bool:
    return [found.end() for found in _SENTENCE_END.finditer(line)] == [len(line)]


def _share(lines: Sequence[str], test: Callable[[str], object]) -> float:
    return sum(bool(test(line)) for line in lines) / len(lines)
