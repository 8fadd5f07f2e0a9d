"""Build a lattice and rank its texts, for single queries and for sessions."""

import dataclasses
import itertools
from typing import NamedTuple

from .lattice import Lattice
from .literals import Literals
from .ngram_model import PinyinNgramModel
from .paths import Word
from .rescoring import rescored
from .scorers import Scorer
from .scripts import Script, script_of, to_script, to_simplified
from .spelling import Spelling
from .user_dictionary import UserDictionary
from .words import Words

_SCRIPT_CONTEXT = 100


class RankedText(NamedTuple):
    text: str
    score: float
    words: list[Word]


@dataclasses.dataclass
class Decoder:
    ngrams: PinyinNgramModel
    scorer: Scorer | None
    spelling: Spelling
    literals: Literals
    user: UserDictionary
    models_words: Words  # The words that only the neural model knows, and rare readings.
    fixed_script: Script | None
    usual_script: Script

    def lattice(self, prefix: str, suffix: str, mixed: bool) -> Lattice:
        """If `mixed`, keys may also stay as they are."""
        tables = [self.ngrams.words, self.models_words, self.user.words]
        return Lattice(self.ngrams, tables, self.spelling, self.literals if mixed else None, prefix, suffix)

    def script(self, lattice: Lattice) -> Script:
        near = lattice.prefix[-_SCRIPT_CONTEXT:] + lattice.suffix[:_SCRIPT_CONTEXT]
        return self.fixed_script or self._script_of(near)

    def best_texts(self, lattice: Lattice, count: int) -> list[RankedText]:
        """Texts for all the keys, best first."""
        script = self.script(lattice)
        paths = lattice.best_paths(max(count, self.scorer.effort.paths if self.scorer else 0))
        if self.scorer:
            paths = rescored(lattice, paths, self.scorer, script)
        own = self._own_phrases(lattice)
        top = paths[0].score if paths else 0.0
        ranked = [([word], top + len(own) - at) for at, word in enumerate(own)]
        texts: dict[str, RankedText] = {}
        for words, score in itertools.chain(ranked, ((path.words(), path.score) for path in paths)):
            text = self.written(words, script)
            texts.setdefault(text, RankedText(text, score, words))
            if len(texts) == count:
                break
        return list(texts.values())

    def written(self, words: list[Word], script: Script) -> str:
        """A user's phrase stays as they wrote it, unless that is in the other script.

        One that could be in either, as 以后, is taken to be in the script that they type with no context.
        """
        if script == "simplified" and all(word.table is not self.user.words for word in words):
            return "".join(word.text for word in words)
        converted = to_script("".join(self._simplified(word) for word in words), script)
        parts, at = [], 0
        for word in words:
            stays = word.table is self.user.words and self._script_of(word.text) == script
            parts.append(word.text if stays else converted[at : at + len(word.text)])
            at += len(word.text)
        return "".join(parts)

    def _script_of(self, text: str) -> Script:
        return script_of(text) or self.fixed_script or self.usual_script

    def _simplified(self, word: Word) -> str:
        return to_simplified(word.text) if word.table is self.user.words else word.text

    def _own_phrases(self, lattice: Lattice) -> list[Word]:
        """The user's phrases that the keys spell in full or by first letters, the latest first."""
        table = self.user.words
        words = lattice.spelled_exactly(table) if table.size else []
        return sorted(words, key=lambda word: -self.user.place[word.text, tuple(table.syllables(word.row))])
