"""BART and mBART."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..data.sampling.sample import Rows
from ..errors import InputError, check_ratios
from ..noise.bart import BartNoise, corrupt_rows
from ..noise.padding import IGNORE_INDEX, pad_rows, unlabelled
from ..noise.spans import ngram_cdf, poisson_cdf
from .base import Collated, Ragged
from .denoising import DenoisingCollator

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "fairseq": {"poisson_lambda": 3.5, "random_ratio": 0.1},
    "mbart": {"mask_ratio": 0.35, "poisson_lambda": 3.5},
    "fengshen": {"max_ngram": 3, "random_ratio": 0.1, "keep_ratio": 0.1},
}


class DataCollatorForBartDenoising(DenoisingCollator):
    """Text infilling and sentence permutation. The labels are the text as it was.

        collator = DataCollatorForBartDenoising(tokenizer, max_length=128)
        batch = collator(["今天天气很好。我们去公园吧！"])

    Args:
        tokenizer: A fast `transformers` tokenizer with a mask token.
        max_length: The longest row, special tokens included.
        mask_ratio: The share of the tokens that spans hide. Spans never overlap.
        poisson_lambda: The mean span length, in words. Each span becomes one mask; one of length 0 inserts it.
        random_ratio: The share of masks that become a random token instead.
        permute_sentence_ratio: The share of the sentences that are shuffled among themselves.
        whole_word: Count and hide whole words. False uses single tokens.
        token_mask_ratio: A further share of the tokens to hide, with one mask each.
        token_deletion_ratio: A further share of the tokens to delete.
        rotate_ratio: The share of rows that are rotated to start at a random word.
        max_ngram: Fengshen's scheme in place of Poisson spans: spans of 1 to `max_ngram` words with weight 1/n, in
            which each token on its own is masked, random or kept, and neighbouring masks merge.
        keep_ratio: With `max_ngram`, the share of the chosen tokens that stay as they are.
        language: The mBART language code of rows that have none of their own.
        decoder_start_token_id: The decoder's first input. By default the target's last token, as in BART and mBART.
        text_column: The field that holds the text, in rows that are dicts.
        pad_to_multiple_of: Round the batch's width up to a multiple of this, but not beyond `max_length`.
        seed: The seed of the noise.
        return_tensors: "pt" for PyTorch's tensors, or "np" for NumPy's arrays.
    """

    _scores_copies = True

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int = 512,
        mask_ratio: float = 0.3,
        poisson_lambda: float = 3.0,
        random_ratio: float = 0.0,
        permute_sentence_ratio: float = 1.0,
        whole_word: bool = True,
        *,
        token_mask_ratio: float = 0.0,
        token_deletion_ratio: float = 0.0,
        rotate_ratio: float = 0.0,
        max_ngram: int | None = None,
        keep_ratio: float = 0.0,
        language: str | None = None,
        decoder_start_token_id: int | None = None,
        text_column: str = "text",
        pad_to_multiple_of: int | None = None,
        seed: int = 0,
        return_tensors: str = "pt",
    ) -> None:
        super().__init__(
            tokenizer,
            max_length,
            decoder_start_token_id=decoder_start_token_id,
            text_column=text_column,
            pad_to_multiple_of=pad_to_multiple_of,
            seed=seed,
            return_tensors=return_tensors,
        )
        ratios = {
            "mask_ratio": float(mask_ratio),
            "random_ratio": float(random_ratio),
            "keep_ratio": float(keep_ratio),
            "permute_sentence_ratio": float(permute_sentence_ratio),
            "rotate_ratio": float(rotate_ratio),
            "token_mask_ratio": float(token_mask_ratio),
            "token_deletion_ratio": float(token_deletion_ratio),
        }
        check_ratios(**ratios)
        noised = mask_ratio + token_mask_ratio + token_deletion_ratio
        check_ratios(**{"mask_ratio + token_mask_ratio + token_deletion_ratio": noised})
        check_ratios(**{"random_ratio + keep_ratio": random_ratio + keep_ratio})
        if not 0.01 <= poisson_lambda <= 1000:
            raise InputError(f"poisson_lambda is {poisson_lambda}: give a mean span length from 0.01 to 1000.")
        if keep_ratio > 0 if max_ngram is None else max_ngram < 1:
            raise InputError("keep_ratio goes with max_ngram, which must be 1 or more.")
        if whole_word:
            self.require_words()
        if language is not None:
            self.token_template.language_id(language)
        vars(self).update(ratios)
        self.poisson_lambda, self.max_ngram = poisson_lambda, max_ngram
        self.whole_word, self.language = whole_word, language
        self._length_cdf = poisson_cdf(poisson_lambda) if max_ngram is None else ngram_cdf(max_ngram)
        self._noise = BartNoise(
            **ratios,
            whole_word=bool(whole_word),
            per_token=max_ngram is not None,
            mask=self.require_mask(),
            capacity=self.capacity,
        )

    @classmethod
    def from_preset(cls, tokenizer: PreTrainedTokenizerBase, preset: str, **overrides: Any) -> Self:
        """Make a collator with published settings.

            collator = DataCollatorForBartDenoising.from_preset(tokenizer, "fairseq", max_length=128)

        Args:
            tokenizer: A fast `transformers` tokenizer with a mask token.
            preset: "paper", "fairseq", "mbart" or "fengshen" (the Chinese Randeng models).
            overrides: Arguments of the constructor, which take priority over the preset.
        """
        if preset not in PRESETS:
            raise InputError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)}.")
        return cls(tokenizer, **PRESETS[preset] | overrides)

    def corrupt(self, rows: Rows) -> tuple[Ragged, Ragged]:
        tables = self._length_cdf, self.vocabulary.special, self.vocabulary.ordinary
        source = corrupt_rows(rows.tokens, rows.offsets, rows.boundaries, rows.keys, self._noise, *tables)
        return source, (rows.tokens, rows.offsets)

    def collate(self, rows: Rows) -> Collated:
        batch = super().collate(rows)
        if self._scores_copies:
            return batch
        # The noise does not look at ordinary ids. So it hides the same places if each has an id of its own.
        special = self.vocabulary.special
        places = len(special) + np.arange(len(rows.tokens))
        tables = self._length_cdf, np.concatenate([special, special[rows.tokens]]), self.vocabulary.ordinary
        source, _ = corrupt_rows(places, rows.offsets, self.boundaries(rows), rows.keys, self._noise, *tables)
        hidden = np.where(np.isin(places, source), IGNORE_INDEX, rows.tokens)
        before, after = map(unlabelled, self.special_tokens(rows, rows.offsets))
        labels = pad_rows(hidden, rows.offsets, before, after, batch["labels"].shape[1], IGNORE_INDEX)
        return batch | {"labels": torch.from_numpy(labels)}

    def masked_only(self) -> Self | None:
        """This collator, with labels only for the tokens that its noise hides. None if a subclass has its own noise."""
        view = copy.copy(self)
        view._scores_copies = False
        return view if type(self).corrupt is DataCollatorForBartDenoising.corrupt else None

    def languages(self, rows: Rows) -> Sequence[str | None] | None:
        if self.language is None:
            return rows.languages
        return [language or self.language for language in rows.languages or [None] * len(rows)]
