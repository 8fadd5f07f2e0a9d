"""Measure how much of a run's text its tokenizer cannot spell."""

import logging

import numpy as np

from ..arithmetic import ceil_div
from ..data.corpus.concatenated import ConcatenatedTokens
from ..data.corpus.token_corpus import TokenCorpus
from ..errors import InputError

logger = logging.getLogger(__name__)

_MOST_UNKNOWN = 0.05
_SHOWN = 0.001
_BLOCK, _BLOCKS = 1 << 12, 256


def unknown_share(corpus: TokenCorpus, unknown: int) -> float:
    """By blocks from all over the corpus."""
    starts = np.arange(0, corpus.num_tokens, _BLOCK * ceil_div(corpus.num_tokens, _BLOCK * _BLOCKS))
    every = ConcatenatedTokens(corpus.files)
    pieces, offsets = every.locate(starts, np.minimum(_BLOCK, corpus.num_tokens - starts))
    return round(float(np.mean(every.tokens(pieces, int(offsets[-1])) == unknown)), 4)


def check_unknown_share(name: str, share: float, advice: str | None) -> None:
    """With no `advice`, any share passes."""
    found = f"{share:.1%} of the tokens of {name} are the unknown token"
    if advice and share > _MOST_UNKNOWN:
        raise InputError(f"{found}, so the model would see too little of the text. {advice}")
    if share >= _SHOWN:
        logger.info("%s. Those are never labels.", found)
