"""How often the input method gives the right text: for whole clauses, and for a few words beside a baseline."""

import collections
import difflib
import heapq
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ..arithmetic import ceil_div
from ..errors import InputError
from ..pinyin.dataset import PinyinInputDataset
from ..pinyin.readings import read
from ..pinyin.samples import nth_label, reach
from ..pinyin.store import READING, WORD_START
from ..pinyin.syllables import KEYS, SLOTS, meanings
from ..text.characters import text_of
from .input_method import InputMethod
from .learning import sample_documents
from .scripts import to_simplified

_COUNTED_CHARACTERS = 20_000_000
_QUIET_SECONDS = 2
_BREAKS = "，。！？；：…～,.!?;:~\n"
_CLAUSE = re.compile(f"(?<![^{_BREAKS}“「]) *([\u3400-\u9fff]+) *(?![^{_BREAKS}])")
_PREFIX = 64


class _TypedWords(NamedTuple):
    prefix: str
    text: str
    suffix: str
    syllables: list[str]


def evaluate_typing(
    input_method: InputMethod,
    train: Sequence[PinyinInputDataset],
    held_out: Sequence[PinyinInputDataset],
    runs: int = 200,
    ks: Sequence[int] = (1, 5, 10),
) -> dict[str, float]:
    """Precision at k on whole clauses, and on runs of 1 to 3 words with the text on both sides.

        train = PinyinInputDataset("corpus.jsonl", tokenizer, part="train")
        held_out = PinyinInputDataset("corpus.jsonl", tokenizer, part="held_out")
        scores = evaluate_typing(InputMethod.from_pretrained("ime/"), [train], [held_out], runs=3)

    The keys are typed with no separators. Clauses are typed in full, with no text after the cursor, and with and
    without the text before it: these results are named `eval_clause_*`, and include character accuracy. Runs are typed
    in full and by first letters, beside a baseline that takes the most frequent characters for each syllable.

    Args:
        input_method: The input method to evaluate.
        train: The datasets in which the baseline counts characters.
        held_out: The datasets from which the runs are taken.
        runs: How many runs to type, and at most how many clauses.
        ks: The values of k: a run counts as correct if its text is among the first k candidates.
    """
    samples, frequent = sample_runs(held_out, runs), _frequent_characters(train)
    hits = collections.Counter[str]()
    for sample in tqdm(samples, "Typing runs", unit=" runs", delay=_QUIET_SECONDS):
        first_letters = [syllable[0] for syllable in sample.syllables]
        for mode, keys in (("full", sample.syllables), ("abbreviated", first_letters)):
            offered = input_method.candidates("".join(keys), sample.prefix, sample.suffix, max(ks))
            for name, texts in (("", [text for text, _ in offered]), ("baseline_", _baseline(frequent, keys, max(ks)))):
                hits.update({f"eval_{name}p_at_{k}_{mode}": int(sample.text in texts[:k]) for k in ks})
    results = {name: count / runs for name, count in sorted(hits.items())}

    clauses = sample_clauses(held_out, runs)
    for ending, with_prefix in (("", False), ("_with_prefix", True)) if clauses else ():
        bar = tqdm(clauses, "Typing clauses" + ending.replace("_", " "), unit=" clauses", delay=_QUIET_SECONDS)
        found = [type_clause(input_method, clause, with_prefix, max(ks)) for clause in bar]
        results |= {f"eval_clause_{name}{ending}": value for name, value in clause_scores(clauses, found, ks).items()}
    return results


def sample_runs(datasets: Sequence[PinyinInputDataset], count: int) -> list[_TypedWords]:
    """Runs of 1 to 3 words, spread evenly over the text."""
    starts, samples = np.cumsum([0, *map(len, datasets)]), []
    for number in range(count):
        index = int(starts[-1]) * number // count
        source = int(np.searchsorted(starts, index, side="right")) - 1
        samples.append(_typed_words(datasets[source], index - int(starts[source]), words=1 + number % 3))
    return samples


def _typed_words(dataset: PinyinInputDataset, index: int, words: int) -> _TypedWords:
    """From the start of the word that holds label `index`; shorter where the clause or the slots end."""
    points, marks = dataset.store.points.values, dataset.store.marks.values
    first = label = nth_label(marks, dataset.store.counts.values, index)
    while marks[first] < WORD_START and marks[first - 1] & READING and label - first < SLOTS - 1:
        first -= 1
    ends = []
    for end in range(first + 1, first + SLOTS + 1):
        if marks[end] >= WORD_START or not marks[end] & READING:
            ends.append(end)
        if not marks[end] & READING:
            break
    last, limit = (ends or [first + SLOTS])[:words][-1], dataset.settings.max_context
    prefix = text_of(points[first - reach(points, first - 1, -1, limit) : first])
    suffix = text_of(points[last : last + reach(points, last, 1, limit)])
    return _TypedWords(
        prefix, text_of(points[first:last]), suffix, [KEYS[mark & READING] for mark in marks[first:last]]
    )


def _frequent_characters(datasets: Sequence[PinyinInputDataset]) -> dict[str, collections.Counter[str]]:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for store in (dataset.store for dataset in datasets):
        every = slice(None, None, ceil_div(store.points.length, _COUNTED_CHARACTERS))
        pairs = store.points.values[every].astype(np.int64) << 16 | store.marks.values[every] & READING
        for pair, count in zip(*(part.tolist() for part in np.unique(pairs, return_counts=True)), strict=True):
            counts[KEYS[pair & READING]][chr(pair >> 16)] += count
    return counts


def _baseline(frequent: dict[str, collections.Counter[str]], keys: Sequence[str], k: int) -> list[str]:
    best = [(0.0, "")]
    for key in keys:
        options = sum((frequent[syllable] for syllable in meanings(key)), collections.Counter[str]()).most_common(k)
        best = heapq.nlargest(k, ((score + math.log(n), text + one) for score, text in best for one, n in options))
    return [text for _, text in best]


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
