"""The special tokens that a model expects around a text."""

import itertools
from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from ..text.tokenization.vocabulary import first_id


class SpecialTokenTemplate:
    """The tokenizer's template: `<s> X </s>`, `[CLS] X [SEP]`, `X </s> zh_CN`, `zh_CN X </s>`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        probe = tokenizer.backend_tokenizer.encode("a")
        # The tokenizer pads if its last call did.
        ids = list(itertools.compress(probe.ids, probe.attention_mask))
        sequences = itertools.compress(probe.sequence_ids, probe.attention_mask)
        text = [at for at, sequence in enumerate(sequences) if sequence is not None]
        self.before: list[int] = ids[: text[0]] if text else ids[:1]
        self.after: list[int] = ids[text[-1] + 1 :] if text else ids[1:]
        end = first_id(tokenizer.eos_token_id, tokenizer.sep_token_id)
        if not self.after and end is not None:
            self.after = [end]
        self.languages: dict[str, int] = dict(getattr(tokenizer, "lang_code_to_id", {}))
        if not self.languages and hasattr(tokenizer, "src_lang"):  # NLLB lists its codes only as special tokens.
            self.languages = dict(zip(tokenizer.extra_special_tokens, tokenizer.extra_special_tokens_ids, strict=True))
        roles = ("bos", "cls", "eos", "sep", "pad")
        self.ids = {getattr(tokenizer, f"{role}_token_id") for role in roles} - {None} | {*self.languages.values()}

    def __len__(self) -> int:
        return len(self.before) + len(self.after)

    def language_id(self, language: str) -> int:
        if language not in self.languages:
            known = ", ".join(self.languages) or "none: only such tokenizers as mBART's do"
            raise InputError(f"The tokenizer has no language code {language!r}. It has {known}.")
        return self.languages[language]

    def found_in(self, ids: np.ndarray) -> tuple[int, int]:
        """How many of its tokens `ids` begin with, and how many they end with. Any language's code will do."""
        head = self._without_language(ids[: len(self.before)].tolist())
        before = self._without_language(self.before)
        leading = max(n for n in range(len(head) + 1) if head[:n] == before[len(before) - n :])
        tail = self._without_language(ids[max(len(ids) - len(self.after), leading) :].tolist())
        after = self._without_language(self.after)
        trailing = max(n for n in range(len(tail) + 1) if tail[len(tail) - n :] == after[:n])
        return leading, trailing

    def lacking_in(self, ids: np.ndarray) -> list[bool]:
        """For each of its tokens, whether `ids` come without it."""
        leading, trailing = self.found_in(ids)
        return [not -leading <= place < trailing for place in range(-len(self.before), len(self.after))]

    def _without_language(self, ids: list[int]) -> list[int | None]:
        return [None if token in self.languages.values() else token for token in ids]

    def for_rows(self, count: int, languages: Sequence[str | None] | None) -> tuple[np.ndarray, np.ndarray]:
        """What goes before and after each row, as two matrices."""
        templates = np.empty((count, len(self)), np.int64)
        templates[:] = self.before + self.after
        if languages is not None and self.languages:
            slot = np.isin(templates[0], list(self.languages.values()))
            for row, language in enumerate(languages):
                if language is not None:
                    templates[row, slot] = self.language_id(language)
        return templates[:, : len(self.before)].copy(), templates[:, len(self.before) :].copy()
