"""Show token ids and text in a terminal or a log."""

import io
import logging
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..errors import escaped

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_WIDE = "\u2014\u2018-\u2026\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"
_SPACE_BY_WIDE = re.compile(f"(?<=[{_WIDE}]) | (?=[{_WIDE}])")


def readable(
    tokenizer: "PreTrainedTokenizerBase", ids: Iterable[int], limit: int | None = None, one_line: bool = True
) -> str:
    """The text, special tokens included, cut off after `limit` characters."""
    text = str(tokenizer.decode([int(token) for token in ids if token >= 0], clean_up_tokenization_spaces=False))
    if type(tokenizer.backend_tokenizer.model).__name__ == "WordPiece":  # It puts a space after every character.
        text = _SPACE_BY_WIDE.sub("", text)
    text = printable(text) if one_line else re.sub(r"[^\n\t]+", lambda found: printable(found[0]), text)
    return text if limit is None or len(text) <= limit else text[:limit] + "…"


class EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escaped(super().format(record))


def tolerate_any_console() -> None:
    """Under an ASCII locale, as on some clusters, Chinese is printed as escapes and does not crash the program."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """`text` with line ends and other controls escaped, so that they cannot disturb a terminal or a log."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: repr(found.group())[1:-1], text)
