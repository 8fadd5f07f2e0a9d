"""A neural model rescores the places where the lattice's best paths differ from its first.

Each such place is an edit. The model scores both versions of it, between the same text on each side, and a path gains
what its edits gain. So a long clause is scored in short windows, and many paths share one pass through the model.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .lattice import Lattice, Letter
from .paths import Path
from .scorers import ModelInput, Scorer, Span
from .scripts import Script, to_script

_NOT_SCORED = -3.0  # The most that an edit gains if the model did not score it. Most edits make a text worse.
_CLAUSE = 24  # Longer input than this many characters gets more of the model's time, in proportion,
_MAX_CLAUSES = 4  # up to this many times as much.


class _Edit(NamedTuple):
    """`letters` in place of those of the first path from `start` to `end`."""

    start: int
    end: int
    letters: tuple[Letter, ...]


def rescored(lattice: Lattice, paths: list[Path], scorer: Scorer, script: Script) -> list[Path]:
    """The same paths with new scores, best first."""
    if len(paths) < 2:
        return paths
    effort = scorer.effort
    close = [path for path in paths[: effort.paths] if path.score >= paths[0].score - effort.margin]
    first, *others = (_letters(lattice, path, script) for path in close)
    edits = [list(_edits(first, letters)) for letters in others]
    gains = _gains(lattice, first, list(dict.fromkeys(itertools.chain.from_iterable(edits))), scorer)
    usual = min(_NOT_SCORED, statistics.median(gains.values() or [0.0]))
    totals = [0.0, *(sum(gains.get(edit, usual) for edit in own) for own in edits)]
    totals += [usual] * (len(paths) - len(close))
    scored = (path._replace(score=path.score + effort.weight * gain) for path, gain in zip(paths, totals, strict=True))
    return sorted(scored, key=lambda path: -path.score)


def _gains(lattice: Lattice, first: list[Letter], edits: list[_Edit], scorer: Scorer) -> dict[_Edit, float]:
    """For as many edits as the budget allows, in their order."""
    text = "".join(letter.text for letter in first)
    # With no text on a side, the model is told that a clause ends there. Else BERT takes a short input for a title.
    prefix, suffix = lattice.prefix[-_CLAUSE:] or "，", lattice.suffix[:_CLAUSE] or "，"
    budget = scorer.effort.tokens * min(max(1, len(first) / _CLAUSE), _MAX_CLAUSES)
    rows: set[ModelInput] = set()
    asked, spans = [], []
    for edit in edits:
        if not all(letter.key for letter in (*edit.letters, *first[edit.start : edit.end])):
            continue  # The model has no key for text that is kept as typed.
        before, after = prefix + text[: edit.start], text[edit.end :] + suffix
        old = list(scorer.queries(_span(before, first[edit.start : edit.end], after)))
        new = list(scorer.queries(_span(before, edit.letters, after)))
        unseen = {row for row, _ in old + new} - rows
        if (cost := sum(row.tokens for row in unseen)) <= budget:
            rows |= unseen
            budget -= cost
            asked.append(edit)
            spans += [old, new]
    scores = scorer.log_probs(spans)
    return {edit: new - old for edit, old, new in zip(asked, scores[::2], scores[1::2], strict=True)}


def _span(before: str, letters: Sequence[Letter], after: str) -> Span:
    return Span(before, "".join(one.text for one in letters), tuple(one.key for one in letters), after)


def _letters(lattice: Lattice, path: Path, script: Script) -> list[Letter]:
    letters = lattice.letters(path.words())
    if script == "simplified":
        return letters
    return [letter._replace(text=text) for letter, text in zip(letters, to_script(path.text, script), strict=True)]


def _edits(first: list[Letter], other: list[Letter]) -> Iterator[_Edit]:
    """The stretches between the letters that two paths share."""
    places = {letter: at for at, letter in enumerate(first)}
    shared = [(places[letter], at) for at, letter in enumerate(other) if letter in places]
    for (start, begin), (end, stop) in itertools.pairwise([(-1, -1), *shared, (len(first), len(other))]):
        if letters := tuple(other[begin + 1 : stop]):
            yield _Edit(start + 1, end, letters)
