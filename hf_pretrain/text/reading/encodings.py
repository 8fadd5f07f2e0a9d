"""Open a text file in its encoding, which `charset_normalizer` detects."""

import codecs
import io
import logging

import charset_normalizer

from ...errors import InputError
from ...remote.paths import AnyPath
from .compression import open_bytes, open_lines

logger = logging.getLogger(__name__)

# Bytes that do not decode become this lone surrogate, so that the reader can report their line.
_UNDECODABLE = "\udcff"
codecs.register_error("hf_pretrain.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))

# Korean and Japanese bytes are valid GB18030 too, so those encodings must be candidates.
_SUPPORTED = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp950", "cp1252", "euc_kr", "cp932"]
_BLOCK, _SEARCHED_BLOCKS = 1 << 17, 128


def open_text(path: AnyPath, encoding: str | None, span: tuple[int, int] | None = None) -> io.TextIOWrapper:
    """Open `path`, or the lines that begin in a `span` of its bytes. Every kind of line end is read as a newline."""
    encoding = encoding or detect_encoding(path)
    try:
        return io.TextIOWrapper(open_lines(path, *span) if span else open_bytes(path), encoding, "hf_pretrain.mark")
    except LookupError:
        raise InputError(f"--encoding {encoding} is not known. Try utf-8, utf-16, gb18030, big5 or cp1252.") from None


def detect_encoding(path: AnyPath, warn: bool = True) -> str:
    """No match means UTF-8, and the reader then reports the lines that do not decode."""
    match = charset_normalizer.from_bytes(_sample(path), cp_isolation=_SUPPORTED, preemptive_behaviour=False).best()
    encoding = match.encoding if match else "utf_8"
    if warn and encoding != "utf_8":
        logger.warning("Reading %s as %s. If that is wrong, pass --encoding (Big5 is cp950).", path, encoding)
    return encoding


def encoding_hint(text: str) -> str:
    """What to add to a message about `text`, if a wrong encoding may be the cause."""
    return " (some of its bytes are not text: see --encoding)" if _UNDECODABLE in text or "\0" in text else ""


def _sample(path: AnyPath) -> bytes:
    """Whole lines from the first block that is not ASCII. Empty if that is UTF-8, or the first 16 MB have none."""
    utf8 = codecs.getincrementaldecoder("utf-8")("hf_pretrain.mark")
    with open_bytes(path) as file:
        for _ in range(_SEARCHED_BLOCKS):
            block = file.read(_BLOCK) + file.readline(_BLOCK)
            if b"\0" in block:  # In UTF-16 and UTF-32, a newline byte is only part of a character.
                return block[: len(block) // 4 * 4]
            if _UNDECODABLE in utf8.decode(block):  # The library reads a few short chunks, which must not be ASCII.
                return b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())
            if not block.isascii():
                break
    return b""
