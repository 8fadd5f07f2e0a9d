"""Choose a run's held-out text, keep it out of training, and say what was found."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from ..data.corpus.concatenated import ConcatenatedTokens
from ..data.corpus.token_corpus import TokenCorpus
from ..data.held_out.overlap import seen_tokens
from ..data.held_out.selection import Spans, hold_out
from ..data.held_out.split import Split, split_corpora
from ..interfaces import Json
from ..storage import cached, digest, read_json, write_json

logger = logging.getLogger(__name__)

INDEXED_TOKENS = 1 << 24  # Of all corpora together. Each takes about 60 bytes while the training data is searched.
_OVERLAP_TO_WARN = 0.1


def choose_splits(
    corpora: Mapping[str, TokenCorpus], shares: Mapping[str, float], separator: int | None, record: Json | None
) -> dict[str, Split]:
    """`record` holds a resumed run's splits, and is updated. If it is None, copies stay in the training data."""
    if record is None:
        return {
            name: Split(hold_out(one, shares[name], separator)[1] if shares[name] else [])
            for name, one in corpora.items()
        }
    keys = {name: digest(corpus.fingerprint, shares[name]) for name, corpus in corpora.items()}
    stored = {name: record[name] for name in corpora if record.get(name, {}).get("key") == keys[name]}

    def propose(name: str) -> Spans | Split:
        if name in stored:
            return Split.from_json(stored[name])
        share = min(shares[name], INDEXED_TOKENS / len(corpora) / corpora[name].num_tokens)
        return hold_out(corpora[name], share, separator)[1] if share else []

    def build(path: Path) -> None:
        splits = split_corpora(list(corpora.values()), list(map(propose, corpora)), max(shares.values()), separator)
        write_json(path, [split.to_json() for split in splits])

    found = list(stored.values())
    if len(stored) < len(corpora):
        found = read_json(cached(f"splits/{digest(list(keys.values()), stored, separator)}", build))
    record.clear()
    record |= {name: split | {"key": keys[name]} for name, split in zip(corpora, found, strict=True)}
    splits = {name: Split.from_json(split) for name, split in record.items()}
    for name, split in splits.items():
        if size := sum(stop - start for start, stop in split.copies):
            message = "Not training on %s tokens of %s (%.1f%%): they are copies or near copies of held-out documents."
            logger.info(message, f"{size:,}", name, 100 * size / corpora[name].num_tokens)
    return splits


def seen_in_training(
    rows: Mapping[str, Sequence[np.ndarray]], training: Sequence[tuple[TokenCorpus, Spans]], separator: int | None
) -> dict[str, np.ndarray]:
    """For each row, how many of its tokens are in passages that the training data has too."""
    every = [row for own in rows.values() for row in own]

    def build(path: Path) -> None:
        sources = [ConcatenatedTokens(corpus.files, spans) for corpus, spans in training]
        path.write_bytes(seen_tokens(every, sources, separator).astype("<i8").tobytes())

    content = xxhash.xxh3_128_hexdigest(np.concatenate([[len(row) for row in every], *every]).astype("<i4").tobytes())
    key = digest(content, [[corpus.fingerprint, spans] for corpus, spans in training], separator)
    seen = np.fromfile(cached(f"overlap/{key}", build), "<i8")
    return dict(zip(rows, np.split(seen, np.cumsum([len(own) for own in rows.values()])[:-1]), strict=True))


def report_overlap(name: str, share: float, is_validation: bool, record: Json) -> None:
    """The card gets it from `record`."""
    record.setdefault("overlap", {})[name] = round(share, 4)
    found = f"{share:.1%} of the text of {name} that is evaluated on also occurs in the training data"
    if share >= _OVERLAP_TO_WARN:
        fix = "Use other text" if is_validation else "Deduplicate the corpus, or give a --validation_file"
        logger.warning("%s, so its results will look better than they are. %s.", found, fix)
    elif is_validation:
        logger.info("%s.", found)
