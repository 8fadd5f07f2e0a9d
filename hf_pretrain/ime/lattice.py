"""A lattice of the words that fit the keys. It grows by one column for each key, and never changes an earlier one."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from .literals import Literals
from .ngram_model import STATE_SHAPE, PinyinNgramModel, words_after
from .paths import Arc, Node, Path, Word
from .spelling import LONGEST, Spelling
from .words import BREAK, LATIN, START, Words, complete, extend

MAX_KEYS = 512
SEPARATORS = "' "

_NODES = 16  # For each column.
_WORDS = 40  # The words of a column that the n-grams score.
_ARCS = 48  # The arcs of a column that are kept.
_FIRST_WORDS = 300  # Of those whose pinyin is not typed in full.
_CAPITAL = 8.0  # In mixed input, a capital after small letters is more likely to be English.
_FAR_FETCHED = 3.0
_MARGIN = 12.0  # In nats. Arcs that are further than this behind the best of their column are dropped.

_LiteralArc = tuple[Arc, np.ndarray]  # For text that is kept as typed, with the state after it.
_Prefixes = tuple[np.ndarray, np.ndarray]  # Partly typed words, as ranges and costs: see `words.extend`.


class _KeyColumn(NamedTuple):
    nodes: list[Node]
    prefixes: list[_Prefixes]  # For each table.
    literals: list[_LiteralArc]


class Letter(NamedTuple):
    """One character of a path, with the keys that it stands for."""

    text: str
    start: int
    end: int
    key: int  # What the neural model is shown, or 0 for text that is kept as typed.


class Lattice:
    def __init__(
        self,
        ngrams: PinyinNgramModel,
        tables: Sequence[Words],
        spelling: Spelling,
        literals: Literals | None,
        prefix: str = "",
        suffix: str = "",
    ) -> None:
        self.keys, self.prefix, self.suffix = "", prefix, suffix
        self._ngrams, self._spelling, self._literals = ngrams, spelling, literals
        self._tables = [table for table in tables if table.size]
        self._following = words_after(suffix)
        nothing = np.empty((0, 4), np.int64), np.empty(0)
        self._columns = [_KeyColumn([Node([])], [nothing] * len(self._tables), [])]
        # The nodes of all columns again, as arrays.
        self._scores = np.full((MAX_KEYS + 1, _NODES), -np.inf)
        self._states = np.zeros((MAX_KEYS + 1, _NODES, *STATE_SHAPE), np.int64)
        self._scores[0, 0], self._states[0, 0] = 0, ngrams.state_after(prefix)
        self._letters: dict[tuple[int, int, int, int], list[Letter]] = {}

    def push(self, keys: str) -> None:
        if len(self.keys) + len(keys) > MAX_KEYS:
            raise InputError(f"That is more than {MAX_KEYS} keys. Type fewer keys, and choose a candidate first.")
        for key in keys:
            self.keys += key
            end = len(self.keys)
            if key in SEPARATORS:
                self._columns.append(self._columns[-1])
                self._scores[end], self._states[end] = self._scores[end - 1], self._states[end - 1]
            else:
                self._columns.append(self._column(end))

    def pop(self) -> None:
        self.keys = self.keys[:-1]
        self._columns.pop()
        self._letters.clear()

    def best_paths(self, count: int) -> list[Path]:
        """Texts for all the keys, of which the last syllable may be unfinished."""
        end = len(self.keys.rstrip(SEPARATORS))
        if not end:
            return []
        prefixes = self._prefixes(end, unfinished=end == len(self.keys))
        arcs, states = self._arcs(end, prefixes, self._columns[end].literals, max(count, _WORDS), margin=np.inf)
        endings = self._ngrams.score_ending(states, self._following).tolist()
        arcs = [Arc(arc.total + ending, arc.source, arc.word) for arc, ending in zip(arcs, endings, strict=True)]
        return list(itertools.islice(Node(sorted(arcs, key=lambda arc: -arc.total)), count)) if arcs else []

    def first_words(self, end: int) -> list[Word]:
        """The words that `keys[:end]` spell, best first. Far-fetched spellings are left out."""
        found = [spelled for table in self._tables for spelled in self._spelled(table, end)]
        least = min((cost for _, _, cost in found), default=0)
        return [word for word, _, cost in sorted(found, key=lambda one: -one[1]) if cost <= least + _FAR_FETCHED]

    def spelled_exactly(self, table: Words) -> list[Word]:
        """The words of `table` for which the keys are the whole pinyin, or the first letters."""
        found = self._spelled(table, len(self.keys.rstrip(SEPARATORS)))
        letters = sum(key not in SEPARATORS for key in self.keys)
        return [word for word, _, cost in found if not cost or len(word.text) == letters > 1]

    def _spelled(self, table: Words, end: int) -> Iterator[tuple[Word, float, float]]:
        """Each word that `keys[:end]` spell, with its score and the cost of that spelling."""
        prefixes = self._prefixes(end, unfinished=True) if end == len(self.keys) else self._columns[end].prefixes
        ranges, costs = next(found for one, found in zip(self._tables, prefixes, strict=True) if one is table)
        first = len(self.keys) - len(self.keys.lstrip(SEPARATORS))
        chosen = ranges[:, START] == first
        rows, numbers = complete(table.offsets, ranges[chosen], table.size)
        costs = costs[chosen][numbers]
        best = _best(table.log_probs[rows] - table.reading_costs[rows] - costs, _FIRST_WORDS, np.inf)
        best = np.union1d(best, np.flatnonzero(costs == 0))
        rows, costs = rows[best], costs[best]
        scores = self._ngrams.score(self._states[np.zeros_like(rows), 0], table, rows)[0] - costs
        for row, score, cost in zip(rows.tolist(), scores.tolist(), costs.tolist(), strict=True):
            yield Word(table.text(row), first, end, table, row), score, cost

    def letters(self, words: Sequence[Word]) -> list[Letter]:
        letters = []
        for word in words:
            if word.table is None:
                letters += [Letter(one, at, word.end, 0) for at, one in enumerate(word.text, word.end - len(word.text))]
                continue
            name = word.start, word.end, id(word.table), word.row
            if name not in self._letters or word.end == len(self.keys):  # The last word may be unfinished.
                found = min(self._alignments(word.text, word.table.syllables(word.row), word.start, word.end))[1]
                if word.end == len(self.keys):
                    letters += found
                    continue
                self._letters[name] = found
            letters += self._letters[name]
        return letters

    def _alignments(
        self, text: str, syllables: list[int], start: int, end: int
    ) -> Iterator[tuple[float, list[Letter]]]:
        """The ways to share `keys[start:end]` among the syllables, each with its cost."""
        if not syllables or start == end:
            yield from [(0.0, [])] * (not syllables and start == end)
        elif self.keys[start] in SEPARATORS:
            yield from self._alignments(text, syllables, start + 1, end)
        else:
            for stop in range(start + 1, min(start + LONGEST, end) + 1):
                table = self._spelling.at_the_end if stop == len(self.keys) else self._spelling.inside
                meanings = table.get(self.keys[start:stop].lower())
                if meanings and (meaning := meanings.by_syllable.get(syllables[0])):
                    for cost, rest in self._alignments(text[1:], syllables[1:], stop, end):
                        yield meaning.cost + cost, [Letter(text[0], start, stop, meaning.key), *rest]

    def _column(self, end: int) -> _KeyColumn:
        prefixes, literals = self._prefixes(end, unfinished=False), list(self._literal_arcs(end))
        arcs, states = self._arcs(end, prefixes, literals, _WORDS, _MARGIN)
        by_state: dict[bytes, list[int]] = {}
        for at, state in enumerate(states):
            by_state.setdefault(state.tobytes(), []).append(at)
        groups = list(by_state.values())[:_NODES]
        nodes = [Node([arcs[at] for at in group]) for group in groups]
        self._scores[end] = [node.score for node in nodes] + [-np.inf] * (_NODES - len(nodes))
        self._states[end, : len(nodes)] = states[[group[0] for group in groups]]
        return _KeyColumn(nodes, prefixes, literals)

    def _prefixes(self, end: int, unfinished: bool) -> list[_Prefixes]:
        """Extend the partly typed words of earlier columns, and the empty one, by each syllable that ends here."""
        spelled = self._spelling.at_the_end if unfinished else self._spelling.inside
        lowered, matches = self.keys.lower(), []
        for start in range(max(end - LONGEST, 0), end):
            typed = self.keys[start:end]
            if meanings := spelled.get(typed.lower()):
                extra = self._spelling.extra_cost(lowered, start, end)
                if self._literals and typed != typed.lower() and any(map(str.islower, self.keys[:start])):
                    extra += _CAPITAL
                matches.append((start, meanings.syllables, meanings.costs + extra))
        result = []
        for number, table in enumerate(self._tables):
            parts = [self._columns[0].prefixes[number]]
            for start, syllables, syllable_costs in matches:
                ranges, costs = self._columns[start].prefixes[number]
                if self._columns[start].nodes:
                    ranges, costs = np.concatenate([ranges, [[0, table.size, 0, start]]]), np.append(costs, 0)
                parts.append(extend(table.offsets, table.readings, ranges, costs, syllables, syllable_costs))
            ranges, costs = map(np.concatenate, zip(*parts, strict=True))
            result.append((ranges, costs))
        return result

    def _arcs(
        self, end: int, prefixes: list[_Prefixes], literals: list[_LiteralArc], limit: int, margin: float
    ) -> tuple[list[Arc], np.ndarray]:
        """Arcs for the best words that end here, from each node where they begin, and their states. Best first."""
        arcs: list[Arc] = []
        states = [np.empty((0, *STATE_SHAPE), np.int64)]
        for table, (ranges, costs) in zip(self._tables, prefixes, strict=True):
            rows, numbers = complete(table.offsets, ranges, limit)
            starts, costs = ranges[numbers, START], costs[numbers]
            estimates = self._scores[starts, 0] + table.log_probs[rows] - table.reading_costs[rows] - costs
            best = _best(estimates, limit, margin)
            at, nodes = np.nonzero(self._scores[starts[best]] > -np.inf)
            rows, starts, costs = rows[best[at]], starts[best[at]], costs[best[at]]
            scores, after = self._ngrams.score(self._states[starts, nodes], table, rows)
            totals = self._scores[starts, nodes] + scores - costs
            best = _best(totals, max(limit, _ARCS), margin)
            states.append(after[best])
            found = list(zip(starts[best].tolist(), rows[best].tolist(), strict=True))
            words = {(start, row): Word(table.text(row), start, end, table, row) for start, row in set(found)}
            arcs += [
                Arc(total, self._columns[start].nodes[node], words[start, row])
                for total, node, (start, row) in zip(totals[best].tolist(), nodes[best].tolist(), found, strict=True)
            ]
        arcs += [arc for arc, _ in literals]
        states += [state[None] for _, state in literals]
        order = _best(np.array([arc.total for arc in arcs]), len(arcs), margin)
        return [arcs[at] for at in order.tolist()], np.concatenate(states)[order]

    def _literal_arcs(self, end: int) -> Iterator[_LiteralArc]:
        if self._literals is None:
            return
        for start, text, cost, symbol in self._literals.ending(self.keys[:end], self.prefix):
            nodes = self._columns[start].nodes
            if symbol == LATIN:
                nodes, endings = nodes[:1], [0.0]
            else:
                states = self._states[start, : len(nodes)]
                endings = self._ngrams.score_ending(states, _words_after(symbol)).tolist()
            for node, ending in zip(nodes, endings, strict=False):
                spaced = symbol != BREAK and self.keys[start - 1 : start] == " " and _ends_in_ascii(node)
                word = Word(" " * spaced + text, start, end)
                yield Arc(node.score + ending - cost, node, word), _state_after(self._ngrams, symbol)


_words_after, _state_after = functools.cache(words_after), functools.lru_cache(8)(PinyinNgramModel.state_after)


def _ends_in_ascii(node: Node) -> bool:
    return next(iter(node)).text[-1:].encode().isalnum()


def _best(scores: np.ndarray, limit: int, margin: float) -> np.ndarray:
    order = np.argsort(-scores, stable=True)[:limit]
    return order[scores[order] >= scores[order[0]] - margin] if len(order) else order
