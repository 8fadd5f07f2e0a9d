"""Per-document statistics for the corpus report. The workers compute them while they hold the text."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from ...jit import kernel
from ...text.tokenization.vocabulary import offsets_of

BINS = 32
SKETCH = np.dtype([("hash", "<u8", 2), ("minhash", "<u2", BINS)])
EXAMPLES, EXAMPLE_CHARS = 3, 60

_SHORTEST_LINE = 8  # In bytes. Shorter lines repeat in any text.
_LINES_NAMED = 16
_MULTIPLIER, _EMPTY = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xFFFFFFFFFFFFFFFF)
_NEWLINE, _BLANK = ord("\n"), ord(" ")

_TRAIL = "\x80-\xbf€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ"  # UTF-8's continuation bytes, as Windows-1252 shows them.
_GARBLED = re.compile(
    "[\ufffd\x80-\x84\x86-\x9f]|锟斤拷|烫烫烫烫|屯屯屯屯"  # Bytes that were lost, and uninitialised memory.
    f"|Ã[{_TRAIL}]|â€|[ä-é][{_TRAIL}]{{2}}[ã-é]"  # UTF-8 read as Windows-1252.
    "|[銆锛鈥鐨涓].{0,20}[銆锛鈥鐨鍦鏄]"  # UTF-8 read as GBK.
    "|[\xb0-\xd6][\xa1-\xfe](?:[\xa1-\xd7][\xa1-\xfe]){4}"  # GBK read as Latin-1.
)
_SUSPECT = re.compile("[\ufffd\x80-\x9f\xb0-\xd6âä-é锟烫屯銆锛鈥鐨涓]")  # A fast first check.


class Sketches(NamedTuple):
    """The statistics of a batch of documents."""

    documents: np.ndarray  # A hash and a MinHash for each.
    lines: np.ndarray  # The hash of each line, of the documents that have several.
    repeated: list[tuple[int, str, int]]  # Some lines that occur twice in this batch, as (hash, text, bytes).
    counts: collections.Counter[str]  # Of bytes, of garbled documents, and of each special token spelled out.
    garbled: list[str]  # Examples.


def sketch(texts: Sequence[str], marks: re.Pattern[str] | None = None) -> Sketches:
    encoded = [text.encode(errors="replace") for text in texts]
    joined = b"".join(encoded)
    data, offsets = np.frombuffer(joined, np.uint8), offsets_of([len(one) for one in encoded])
    documents = np.empty(len(texts), SKETCH)
    documents["hash"] = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, encoded)), "<u8").reshape(-1, 2)
    documents["minhash"] = _minhashes(data, offsets)

    hashes, spans = _line_hashes(data, offsets, joined.count(b"\n") + len(texts))
    _, first, counts = np.unique(hashes, return_index=True, return_counts=True)
    repeated = []
    for line in first[np.argsort(-counts, kind="stable")[: min(_LINES_NAMED, int((counts > 1).sum()))]]:
        start, stop = spans[line].tolist()
        text = joined[start : min(stop, start + 4 * EXAMPLE_CHARS)].decode(errors="ignore")
        repeated.append((int(hashes[line]), text[:EXAMPLE_CHARS], stop - start))

    suspects = (text for text in texts if not text.isascii() and _SUSPECT.search(text))
    garbled = [found for text in suspects if (found := _GARBLED.search(text))]
    examples = [found.string[max(found.start() - 15, 0) :][:EXAMPLE_CHARS] for found in garbled[:EXAMPLES]]
    totals = collections.Counter(f"mark {mark}" for text in texts for mark in (marks.findall(text) if marks else ()))
    totals.update(bytes=len(joined), garbled=len(garbled))
    return Sketches(documents, hashes, repeated, +totals, examples)


@kernel
def _minhashes(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """One-permutation MinHash (Li et al., 2012) over 16-byte n-grams: five Chinese characters, or three words."""
    out = np.empty((len(offsets) - 1, BINS), np.uint16)
    least = np.empty(BINS, np.uint64)
    for row in range(len(out)):
        least[:] = _EMPTY
        text = data[offsets[row] : offsets[row + 1]]
        older = newer = np.uint64(0)
        first = min(len(text), 16) - 1
        for at in range(len(text)):
            older = older << np.uint64(8) | newer >> np.uint64(56)
            newer = newer << np.uint64(8) | np.uint64(text[at])
            if at >= first:
                value = older * _MULTIPLIER
                value = (value ^ value >> np.uint64(32) ^ newer) * _MULTIPLIER
                value = (value ^ value >> np.uint64(32)) * _MULTIPLIER
                place = value >> np.uint64(59)
                least[place] = min(least[place], value)
        for number in range(BINS):
            step = 0
            while least[(number + step) % BINS] == _EMPTY and step < BINS:  # An empty bin borrows from the next.
                step += 1
            out[row, number] = (least[(number + step) % BINS] >> np.uint64(8)) + np.uint64(step)
    return out


@kernel
def _line_hashes(data: np.ndarray, offsets: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The hash of each line without its outer spaces, and where it starts and stops."""
    hashes, spans = np.empty(most, np.uint64), np.empty((most, 2), np.int64)
    count = 0
    for row in range(len(offsets) - 1):
        start, end = offsets[row], offsets[row + 1]
        while start < end:
            stop = start
            while stop < end and data[stop] != _NEWLINE:
                stop += 1
            if stop - start == end - offsets[row]:
                break
            first, last, start = start, stop, stop + 1
            while first < last and data[first] <= _BLANK:
                first += 1
            while first < last and data[last - 1] <= _BLANK:
                last -= 1
            if last - first >= _SHORTEST_LINE:
                value = np.uint64(0)
                for byte in data[first:last]:
                    value = (value ^ np.uint64(byte)) * _MULTIPLIER
                hashes[count], spans[count, 0], spans[count, 1] = value, first, last
                count += 1
    return hashes[:count], spans[:count]
