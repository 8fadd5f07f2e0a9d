"""Set up a run whose corpora are whole on this machine: hold text out, and find what else must stay out of training."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

from ..data.corpus.token_corpus import TokenCorpus
from ..data.held_out.choice import HeldOutTexts
from ..data.held_out.filter import HeldOutFilter
from ..data.held_out.spans import Spans, joined, outside, pack_spans, tokens_in, unpack_spans, without
from ..data.held_out.whole import WholeCorpus
from ..errors import InputError
from ..interfaces import Json
from ..storage import cached, digest

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class TrainingText:
    """The rows are cut from the `spans`. Of those, the `avoided` were held out only after the run had begun."""

    corpus: TokenCorpus
    spans: Spans
    avoided: Spans

    @property
    def trained(self) -> Spans:
        return without(self.spans, self.avoided)


def split_corpora(
    corpora: Mapping[str, TokenCorpus],
    validation: Mapping[str, TokenCorpus],
    shares: Mapping[str, float],
    most: int,
    separator: int | None,
    record: Json,
    had_validation: bool = False,
) -> tuple[dict[str, TrainingText], HeldOutTexts]:
    """`record` has the choices of a resumed run, and is updated.

    A run that `had_validation` as it is, and has no other text, goes on. Its card gives the overlap as unknown.
    """
    entries = record.setdefault("splits", {})
    keys = {name: digest(corpus.fingerprint, shares[name]) for name, corpus in corpora.items()}
    _follow_renaming(entries, keys)
    held_out = HeldOutTexts(
        {name: WholeCorpus(corpus, keys[name], separator) for name, corpus in corpora.items()},
        {name: WholeCorpus(corpus, corpus.fingerprint, separator) for name, corpus in validation.items()},
        entries,
        record.setdefault("validation", {}),
        trained=list(entries),
        shares=shares,
        most=most,
        separator=separator,
    )
    for name in entries.keys() - corpora.keys() if held_out.new else ():
        entries[name]["is_behind"] = True  # It may come back.

    texts = {}
    for name, corpus in corpora.items():
        own = entries.setdefault(name, {})
        is_behind = own.pop("is_behind", False)
        if own.get("key") != keys[name]:
            spans = unpack_spans(own["held_out"]["spans"]) if "held_out" in own else []
            removed = joined(spans + _scan(corpus, held_out.filter()))
            own |= {"key": keys[name], "removed": pack_spans(removed), "avoided": pack_spans([])}
        elif held_out.new or is_behind:
            found = _scan(corpus, held_out.filter(only_new=not is_behind))
            removed = unpack_spans(own["removed"])
            avoided = without(joined(found + unpack_spans(own["avoided"])), removed)
            if not had_validation or tokens_in(avoided + removed) < corpus.num_tokens:
                own["avoided"] = pack_spans(avoided)
        spans = outside(unpack_spans(own["removed"]), corpus.num_tokens)
        texts[name] = TrainingText(corpus, spans, unpack_spans(own["avoided"]))
        _report(name, texts[name], held_out.texts[name].num_tokens if name in held_out.texts else 0)
    return texts, held_out


def _follow_renaming(entries: Json, keys: Mapping[str, str]) -> None:
    """A corpus is known by its text."""
    moved = {}
    for name in (name for name in keys if entries.get(name, {}).get("key") != keys[name]):
        earlier = (one for one, own in entries.items() if own.get("key") == keys[name] != keys.get(one))
        if (found := next(earlier, None)) is not None:
            moved[name] = entries.pop(found)
    entries |= moved


def _scan(corpus: TokenCorpus, held_out: HeldOutFilter) -> Spans:
    def build(path: Path) -> None:
        path.write_text(pack_spans(held_out.scan(corpus)))

    return unpack_spans(cached(f"splits/{digest(corpus.fingerprint, held_out.key)}", build).read_text())


def _report(name: str, text: TrainingText, held_out: int) -> None:
    total = text.corpus.num_tokens
    if not text.trained:
        raise InputError(
            f"{text.corpus.path} has no text to train on, beside the held-out text and its copies. Give more text, or "
            "a --validation_file with other text and --validation_share 0."
        )
    if (copies := total - tokens_in(text.trained) - held_out) > 0:
        message = "Not training on %s tokens of %s (%.1f%%): they are copies or near copies of held-out documents."
        logger.info(message, f"{copies:,}", name, 100 * copies / total)
    if text.avoided:
        logger.info("The run had begun with some of that text in %s. Other rows take the place of those.", name)
