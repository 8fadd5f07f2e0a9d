"""Open a text file in its encoding, where `charset_normalizer` can tell that for sure."""

import codecs
import io
import itertools
import json
import re

import charset_normalizer

from ...errors import InputError
from ...remote.paths import AnyPath
from .compression import open_bytes, open_lines

# Bytes that do not decode become this lone surrogate, so that the reader can report their line.
_UNDECODABLE = "\udcff"
codecs.register_error("hf_pretrain.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))

# Korean and Japanese bytes are valid GB18030 too, so those encodings must be candidates.
_CANDIDATES = ["utf_16_le", "utf_16_be", "gb18030", "cp950", "cp932", "euc_jp", "euc_kr", "cp1252"]
# Almost any bytes decode in these. This is what Polish, Turkish, Russian or Chinese then becomes.
_GARBLED = {"cp1252": "[³¹ðþýøõšž]|[¡-ÿ]{3}|[¢-ª¬-º¼-¾][¡-ÿ]", "cp932": "^[^ぁ-ん]*$"}
_CLEAR_LEAD, _MUCH_CHAOS = 0.02, 0.2
_HEAD, _SEARCHED_BLOCKS = 1 << 18, 64
_INSIDE_CHARACTERS = bytes(range(0x30, 0x100))


def open_text(path: AnyPath, encoding: str | None, span: tuple[int, int] | None = None) -> io.TextIOWrapper:
    """Open `path`, or the lines that begin in a `span` of its bytes. Every kind of line end is read as a newline."""
    encoding = encoding or detect_encoding(path)
    try:
        return io.TextIOWrapper(open_lines(path, *span) if span else open_bytes(path), encoding, "hf_pretrain.mark")
    except LookupError:
        raise InputError(f"--encoding {encoding} is not known. Try utf-8, utf-16, gb18030, big5 or cp1252.") from None


def detect_encoding(path: AnyPath) -> str:
    """UTF-8 unless what is first not ASCII is surely something else. The reader refuses a line that does not decode."""
    with open_bytes(path) as file:
        blocks = itertools.islice(iter(lambda: file.read(_HEAD), b""), _SEARCHED_BLOCKS)
        head = next(itertools.filterfalse(is_ascii_text, blocks), b"")
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return json.detect_encoding(head)
    if b"\0" not in head:
        if _is_mostly_utf8(head):  # The library would take it for a code page because of one stray byte.
            return "utf_8"
        head = head.rstrip(_INSIDE_CHARACTERS) if len(head) == _HEAD else head
    # At its usual threshold, the library rejects one in a hundred pages of plain Chinese.
    matches = charset_normalizer.from_bytes(head, 1, len(head), 1.0, _CANDIDATES, preemptive_behaviour=False)
    return matches[0].encoding if _is_sure(matches) else "utf_8"


def starts_as_ascii(path: AnyPath) -> bool:
    """Then `detect_encoding` may have to read far."""
    with open_bytes(path) as file:
        return is_ascii_text(file.read(_HEAD))


def has_bad_bytes(text: str) -> bool:
    return _UNDECODABLE in text or "\0" in text


def encoding_hint(text: str) -> str:
    """What to add to a message about `text`, if a wrong encoding may be the cause."""
    if not has_bad_bytes(text):
        return ""
    return " (if it is in another encoding, give --encoding: gb18030 for GBK, cp950 for Big5, cp1252, utf-16 and so on)"


def is_ascii_text(block: bytes) -> bool:
    return block.isascii() and b"\0" not in block


def _is_mostly_utf8(head: bytes) -> bool:
    text = head.decode(errors="hf_pretrain.mark")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return text.count(_UNDECODABLE) <= beyond_ascii / 2


def _is_sure(matches: charset_normalizer.CharsetMatches) -> bool:
    if not matches:
        return False
    best, *others = matches
    if best.encoding in _GARBLED and re.search(_GARBLED[best.encoding], str(best)):
        return False
    if best.chaos > _MUCH_CHAOS and not best.coherence:
        return False
    return all(other.chaos > best.chaos + _CLEAR_LEAD or other.coherence < best.coherence for other in others)
