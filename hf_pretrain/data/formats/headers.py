"""Tell whether a file that should be a bare array of tokens begins with something else."""

import re
import struct
from pathlib import Path

_READ = 1 << 14
_SIZES = (8, 12, 16, 20, 24, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_MAGIC = re.compile(
    rb"[A-Z]{4}|[A-Za-z_]{6}|.{4}\0{4}\{\"|\{\"\w+\"|PAR1|PK\x03\x04|\x80[\x04\x05]\x95|\x89HDF|\x1f\x8b\x08|\x28\xb5\x2f\xfd",
    re.DOTALL,
)
_PADDING = bytes(24)
_SURELY_NO_ID = 1 << 18


def sign_of_header(path: Path, width: int) -> str | None:
    """The evidence of a header, if there is any, for tokens of `width` bytes."""
    with path.open("rb") as file:
        head, size = file.read(_READ), file.seek(0, 2)
    if width > 1 and (magic := _MAGIC.match(head)):
        return f"its first bytes are {magic[0]!r}"
    if _PADDING in head[: _SIZES[-1]]:
        end = head.rfind(_PADDING) + len(_PADDING)
        for header in (one for one in _SIZES if one <= end < one + width and 2 * one <= len(head)):
            if head.count(0, 0, header) > header / 2:
                return f"its first {header:,} bytes are padded with zeros"
    for code, step in (("Q", 8), ("I", 4)):
        fields = struct.unpack_from(f"<{min(len(head), 32) // step}{code}", head)
        for number, value in enumerate(fields):
            # In a small file a count is also a plausible id, unless its field is wider than a token.
            if value >= (_SURELY_NO_ID if step <= width else 16):
                for header in (size - value * width, size - value):
                    if header in (step, *_SIZES) and header >= (number + 1) * step:
                        return f"it states the length of what follows its first {header:,} bytes"
    return None
