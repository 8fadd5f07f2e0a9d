"""Measure how much of the evaluation text occurs in the training data too, and leave out rows of boilerplate."""

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from ..arithmetic import ceil_div
from ..data.corpus.concatenated import ConcatenatedTokens
from ..data.corpus.token_corpus import TokenCorpus
from ..data.held_out.choice import INDEXED_TOKENS
from ..data.held_out.overlap import seen_tokens
from ..data.held_out.rows import ChosenRows
from ..data.held_out.spans import Spans
from ..data.sampling.windows import MemmapDataset
from ..interfaces import Json, MapDataset
from ..storage import cached, digest, pack_numbers, unpack_numbers

logger = logging.getLogger(__name__)

_OVERLAP_TO_WARN = 0.1


def seen_in_training(
    rows: Mapping[str, Sequence[np.ndarray]],
    training: Callable[[], Sequence[tuple[TokenCorpus, Spans]]],
    identity: object,
    separator: int | None,
    record: Json,
) -> dict[str, np.ndarray]:
    """For each row, how many of its tokens are in passages that the training data has too.

    `record` keeps the answer, so that a resume scans nothing. `identity` changes whenever the training data does.
    """
    every = [row for own in rows.values() for row in own]

    def build(path: Path) -> None:
        sources = [ConcatenatedTokens(corpus.files, spans) for corpus, spans in training()]
        path.write_bytes(seen_tokens(every, sources, separator).astype("<i8").tobytes())

    content = xxhash.xxh3_128_hexdigest(np.concatenate([[len(row) for row in every], *every]).astype("<i4").tobytes())
    key = digest(content, identity, separator)
    if record.get("seen", [None])[0] != key:
        record["seen"] = [key, pack_numbers(np.fromfile(cached(f"overlap/{key}", build), "<i8"))]
    seen = unpack_numbers(record["seen"][1])
    return dict(zip(rows, np.split(seen, np.cumsum([len(own) for own in rows.values()])[:-1]), strict=True))


def without_boilerplate(
    windows: Mapping[str, MemmapDataset],
    find_seen: Callable[[Mapping[str, Sequence[np.ndarray]]], Mapping[str, np.ndarray]],
    start: int | None,
    validation: Container[str],
    record: Json,
) -> dict[str, MapDataset]:
    """Leave out the held-out rows that are mostly in the training data too. A `validation` file is only measured.

    The rows' `start` tokens are not compared, since no corpus stores them.
    """
    most = INDEXED_TOKENS // max(len(windows), 4)
    numbers = {name: np.arange(0, len(one), ceil_div(one.num_tokens, most)) for name, one in windows.items()}
    rows = {name: _tokens_of(windows[name], own, start) for name, own in numbers.items()}
    result: dict[str, MapDataset] = dict(windows)
    record.pop("overlap", None)
    for name, seen in find_seen(rows).items():
        lengths = np.array([len(row) for row in rows[name]])
        keep = 2 * seen <= lengths
        if name in validation or not keep.any():
            keep[:] = True
        elif keep.sum() < len(windows[name]):
            result[name] = ChosenRows(windows[name], numbers[name][keep])
        if not keep.all():
            message = "Not evaluating on %d of the %d held-out rows of %s: most of their text is also in training."
            logger.log(logging.INFO if keep.mean() > 0.25 else logging.WARNING, message, (~keep).sum(), len(keep), name)
        report_overlap(name, seen[keep].sum() / max(lengths[keep].sum(), 1), name in validation, record)
    return result


def _tokens_of(dataset: MemmapDataset, rows: np.ndarray, without: int | None) -> list[np.ndarray]:
    found = (np.asarray(sample["input_ids"]) for sample in dataset.draw(rows, np.zeros_like(rows), None))
    return [ids[ids != without] for ids in found] if without is not None else list(found)


def report_overlap(name: str, share: float, is_validation: bool, record: Json) -> None:
    """The card gets it from `record`."""
    entries = record.get("validation") if is_validation else record.get("splits") or record["eras"]["corpora"]
    is_unknown = (entries or {}).get(name, {}).get("held_out", {}).get("may_be_trained_on")
    is_unknown = is_unknown or (is_validation and record.get("read_every_file"))
    record.setdefault("overlap", {})[name] = None if is_unknown else round(share, 4)
    found = f"{share:.1%} of the text of {name} that is evaluated on also occurs in the training data"
    found += "'s first era" * ("eras" in record)
    if share >= _OVERLAP_TO_WARN:
        fix = "Use other text" if is_validation else "Deduplicate the corpus, or give a --validation_file"
        logger.warning("%s, so its results will look better than they are. %s.", found, fix)
    elif is_validation:
        logger.info("%s.", found)
