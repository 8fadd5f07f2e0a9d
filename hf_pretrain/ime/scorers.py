"""How each kind of neural model scores a few characters between two texts."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..pinyin.alphabet import Alphabet
from ..pinyin.collator import DataCollatorForPinyin
from ..pinyin.model import PinyinInputModel
from ..pinyin.syllables import SLOTS

_FLOOR = -20.0  # The lowest score of a character. One that has no token gets this score.
_CACHED_ROWS = 1000
_CAUSAL_AFTER = 3


class Effort(NamedTuple):
    """The compute budget of a model, and the weight of its scores."""

    weight: float  # Of its log probabilities, against the lattice's.
    paths: int
    margin: float  # A path that is more nats than this behind the first is not rescored.
    tokens: int  # The most tokens that it reads for a clause.
    context: int  # Characters on each side.


# A small model has learned from the same text as the n-grams, so it has little to add to them.
_BESIDE_NGRAMS = Effort(0.3, paths=5, margin=1.5, tokens=70, context=4)
_CAUSAL_BESIDE_NGRAMS = Effort(0.3, paths=5, margin=2.5, tokens=70, context=6)
_WITHOUT_NGRAMS = Effort(0.8, paths=100, margin=12.0, tokens=600, context=8)
_BERT = Effort(3.0, paths=100, margin=14.0, tokens=280, context=8)


class Span(NamedTuple):
    before: str
    text: str
    keys: tuple[int, ...]
    after: str


class ModelInput(NamedTuple):
    before: str
    keys: tuple[int, ...] = ()
    chosen: str = ""
    after: str = ""

    @property
    def tokens(self) -> int:
        return len(self.before) + len(self.keys) + len(self.after) + 2


class Scorer:
    """Caches the model's outputs, so an input that the latest key did not change is not computed again."""

    effort: Effort

    def __init__(self) -> None:
        self._outputs: collections.OrderedDict[ModelInput, torch.Tensor] = collections.OrderedDict()

    def queries(self, span: Span) -> Iterator[tuple[ModelInput, int]]:
        """Inputs, each with an index into its output. The values there add up to the span's log probability."""
        raise NotImplementedError

    def log_probs(self, spans: Sequence[list[tuple[ModelInput, int]]]) -> list[float]:
        """For the `queries` of each span."""
        rows = dict.fromkeys(row for queries in spans for row, _ in queries)
        if new := [row for row in rows if row not in self._outputs]:
            with torch.inference_mode():
                self._outputs.update(zip(new, self._forward(new).cpu(), strict=True))
        result = [sum(float(self._outputs[row][at]) for row, at in queries) for queries in spans]
        for row in rows:
            self._outputs.move_to_end(row)
        while len(self._outputs) > _CACHED_ROWS:
            self._outputs.popitem(last=False)
        return result

    def _forward(self, rows: list[ModelInput]) -> torch.Tensor:
        raise NotImplementedError


class MaskedScorer(Scorer):
    """A pinyin model or a BERT. It predicts a span a character at a time, in windows as long as its slots."""

    def __init__(
        self, model: PinyinInputModel, tokenizer: PreTrainedTokenizerBase, max_context: int, has_ngrams: bool
    ) -> None:
        super().__init__()
        self._model, self._alphabet, self._collator = model, Alphabet(tokenizer), DataCollatorForPinyin(tokenizer)
        effort = _BERT if not model.from_scratch else _BESIDE_NGRAMS if has_ngrams else _WITHOUT_NGRAMS
        self.effort = effort._replace(context=min(effort.context, max_context))

    def queries(self, span: Span) -> Iterator[tuple[ModelInput, int]]:
        before, text, keys, after = span
        context = self.effort.context
        for start in range(0, len(text), SLOTS):
            end, left = start + SLOTS, before + text[:start]
            left, right = left[max(len(left) - context, 0) :], (text[end:] + after)[:context]
            for at in range(start, min(end, len(text))):
                yield ModelInput(left, keys[start:end], text[start:at], right), self._alphabet.table[0, ord(text[at])]

    def _forward(self, rows: list[ModelInput]) -> torch.Tensor:
        batch = self._collator([self._features(row) for row in rows])
        inputs = {name: torch.as_tensor(batch[name]).to(self._model.device) for name in batch.keys() - {"labels"}}
        return self._model.log_probs(**inputs).clamp(min=_FLOOR)

    def _features(self, row: ModelInput) -> dict[str, object]:
        alphabet = self._alphabet
        before, after = alphabet.encode(row.before), alphabet.encode(row.after)
        return {
            "input_ids": [alphabet.start, *before, alphabet.end, *after, alphabet.end],
            "token_type_ids": [0] * (len(before) + 2) + [1] * (len(after) + 1),
            "pinyin_ids": row.keys,
            "history_slot_ids": alphabet.encode(row.chosen),
            "label": 0,
        }


class CausalScorer(Scorer):
    """A causal language model, with any tokenizer. It reads the span with a little text on each side."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, has_ngrams: bool) -> None:
        super().__init__()
        self.effort = _CAUSAL_BESIDE_NGRAMS if has_ngrams else _WITHOUT_NGRAMS
        self._model, self._tokenizer = model, tokenizer

    def queries(self, span: Span) -> Iterator[tuple[ModelInput, int]]:
        yield ModelInput(span.before[-self.effort.context :] + span.text + span.after[:_CAUSAL_AFTER]), 0

    def _forward(self, rows: list[ModelInput]) -> torch.Tensor:
        encoded = self._tokenizer([row.before for row in rows], add_special_tokens=False)["input_ids"]
        width = max(2, *map(len, encoded))
        ids = torch.tensor([[*row, *[-100] * (width - len(row))] for row in encoded], device=self._model.device)
        logits = self._model(input_ids=ids[:, :-1].clamp(min=0), use_cache=False).logits.float()
        labels = ids[:, 1:]
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        if (unknown := self._tokenizer.unk_token_id) is not None:
            losses = losses.masked_fill(labels == unknown, -_FLOOR)
        return -losses.sum(1, keepdim=True)
