"""Tell whether a prepared corpus lacks sentence ends: until 0.4.0, only those of Chinese and Latin text were marked."""

import contextlib
from collections.abc import Iterator

import numpy as np
import regex

from ...arithmetic import ceil_div
from ...errors import InputError
from ...remote.paths import AnyPath
from ...remote.transfers import local_folder
from ...text.tokenization.tokenizers import load_tokenizer
from ...text.tokenization.vocabulary import Vocabulary
from .token_files import TokenFiles

_TERMINAL = regex.compile(r"\p{Sentence_Terminal}(?![\p{Number}\p{Latin}])")  # Not the dot of a number or a name.
_ALWAYS_MARKED = ".!?。！？｡"
_SHARE = 0.01  # Any large corpus has a few terminals of other scripts. Those are not worth a scan, and other rows.
_SHARDS, _BLOCKS, _BLOCK = 4, 8, 1 << 13


def lacks_sentence_ends(files: TokenFiles, vocabulary: Vocabulary) -> bool:
    """By a sample. If it does, its sentences must be found again, from its ids."""
    blocks = (next(vocabulary.spell(ids, np.array([0, len(ids)]))) for ids in _sample(files))
    terminals = [terminal for text in blocks for terminal in _TERMINAL.findall(text)]
    return sum(terminal not in _ALWAYS_MARKED for terminal in terminals) > _SHARE * len(terminals)


def vocabulary_to_check(files: TokenFiles) -> Vocabulary | None:
    """For a caller with no tokenizer: that of the corpus's own copy, if an earlier release prepared it."""
    for shard in _earlier_shards(files)[:1]:
        with contextlib.suppress(InputError):  # The copy is gone, or needs code of its own.
            return Vocabulary.of(load_tokenizer(str(local_folder(shard.parent / "tokenizer"))))
    return None


def _earlier_shards(files: TokenFiles) -> list[AnyPath]:
    return [path for path in files.shards if "sentence_ends" not in files.manifests[path.parent]]


def _sample(files: TokenFiles) -> Iterator[np.ndarray]:
    shards = _earlier_shards(files)
    for path in shards[:: ceil_div(len(shards), _SHARDS) or 1]:
        tokens = files.open(path).tokens
        for start in range(0, tokens.length, max(ceil_div(tokens.length, _BLOCKS), _BLOCK)):
            yield tokens.values[start : start + _BLOCK]
