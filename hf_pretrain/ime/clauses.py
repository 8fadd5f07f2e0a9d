"""Sample whole clauses, type them, and score the candidates."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import InputError
from ..pinyin.dataset import PinyinInputDataset
from ..pinyin.readings import read
from ..pinyin.syllables import KEYS
from .input_method import InputMethod
from .learning import sample_documents
from .scripts import to_simplified

_BREAKS = "，。！？；：…～,.!?;:~\n"
_CLAUSE = re.compile(f"(?<![^{_BREAKS}“「]) *([\u3400-\u9fff]+) *(?![^{_BREAKS}])")
_PREFIX = 64


class Clause(NamedTuple):
    prefix: str
    text: str
    syllables: list[str]


def sample_clauses(datasets: Sequence[PinyinInputDataset], count: int) -> list[Clause]:
    """Up to `count` different clauses, spread evenly over the text: Chinese characters between punctuation."""
    found: dict[str, tuple[str, PinyinInputDataset]] = {}
    for dataset in datasets:
        for text in sample_documents([dataset], characters=2_000_000):
            for match in _CLAUSE.finditer(text):
                found.setdefault(match[1], (text[max(match.start(1) - _PREFIX, 0) : match.start(1)], dataset))
    texts, clauses = list(found), []
    for text in (texts[len(texts) * number // min(count, len(texts))] for number in range(min(count, len(texts)))):
        prefix, dataset = found[text]
        if all(readings := read(text, dataset.phrases)[0].tolist()):  # Else there is nothing to type.
            clauses.append(Clause(prefix, text, [KEYS[reading] for reading in readings]))
    return clauses


def type_clause(input_method: InputMethod, clause: Clause, with_prefix: bool, k: int) -> list[str]:
    """The candidates. A refusal gives none, so it counts as a miss."""
    try:
        found = input_method.candidates("".join(clause.syllables), clause.prefix * with_prefix, k=k)
    except InputError:
        return []
    return [text for text, _ in found]


def clause_scores(clauses: Sequence[Clause], candidates: Sequence[list[str]], ks: Sequence[int]) -> dict[str, float]:
    """Precision at each k, and the share of characters that the first candidate has right. Script is ignored."""
    hits, right, total = dict.fromkeys(ks, 0), 0, 0
    for clause, found in zip(clauses, candidates, strict=True):
        text, *offered = map(to_simplified, [clause.text, *found])
        hits = {k: count + (text in offered[:k]) for k, count in hits.items()}
        first = offered[0] if offered else ""
        right += sum(block.size for block in difflib.SequenceMatcher(None, text, first).get_matching_blocks())
        total += max(len(text), len(first))
    return {f"p_at_{k}": count / len(clauses) for k, count in hits.items()} | {"char_accuracy": right / total}
