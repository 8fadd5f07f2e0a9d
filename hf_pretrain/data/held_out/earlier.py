"""What earlier releases held out, for their runs that did not record it."""

import bisect
import math

import numpy as np

from ...arithmetic import ceil_div
from ..corpus.concatenated import ConcatenatedTokens
from ..corpus.token_corpus import TokenCorpus
from .spans import Spans
from .texts import SEPARATOR

_MAX_TOKENS = 2_000_000
_MAX_BLOCKS = 16
_SEARCHED_TOKENS = 1 << 20


def spaced_blocks(corpus: TokenCorpus, share: float, separator: int | None) -> Spans:
    """Of a corpus of tokens: whole documents, in blocks from its whole length."""
    if not share:
        return []
    total = corpus.num_tokens
    wanted = max(min(round(share * total), _MAX_TOKENS), 1)
    indexed = all(file.starts is not None for file in corpus.files)
    blocks = min(max(wanted * len(corpus) // total if indexed else wanted // 4096, 1), _MAX_BLOCKS)

    def next_document_start(token: int) -> int:
        """The first start of a document at or after `token`."""
        if token >= total:
            return total
        if not indexed:
            tokens, _ = ConcatenatedTokens(corpus.files).read(token - 1, min(_SEARCHED_TOKENS, total - token + 1))
            return token + int(np.argmax(tokens == separator))
        return corpus.document_start(bisect.bisect_left(range(len(corpus)), token, key=corpus.document_start))

    held_out: Spans = []
    for block in range(blocks):
        start = next_document_start(max(total * (2 * block + 1) // (2 * blocks), held_out[-1][1] if held_out else 1))
        if start < total:
            held_out.append((start, next_document_start(start + wanted // blocks)))
    if indexed and len(corpus) > 1 and not 0 < sum(stop - start for start, stop in held_out) <= 3 * wanted:
        # The documents are long: take the one whose length is closest to the target.
        documents = range(0, len(corpus), ceil_div(len(corpus), 1000))
        spans = [(corpus.document_start(one), corpus.document_start(one + 1)) for one in documents]
        return [min(spans, key=lambda span: abs(math.log((span[1] - span[0] + 1) / wanted)))]
    return held_out or [(total - wanted, total)]


def every_nth(corpus: TokenCorpus, share: float) -> Spans:
    """Of a corpus of code points, from the second document on."""
    if not share:
        return []
    ends = np.flatnonzero(corpus.files[0].tokens.values == SEPARATOR) + 1
    every = max(round(1 / share), 2)
    return list(zip(ends[:-1:every].tolist(), ends[1::every].tolist(), strict=True))
