"""The base class of the encoder-decoder objectives."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..data.sampling.sample import Rows
from ..errors import InputError
from ..noise.padding import IGNORE_INDEX, pad_rows, row_lengths
from ..text.tokenization.vocabulary import concatenate
from .base import Collated, Collator, Ragged

RaggedOrRows = Ragged | list[Sequence[int] | np.ndarray]


class DenoisingCollator(Collator):
    """The base class of encoder-decoder objectives. A subclass only has to write `corrupt`.

        class Reverse(DenoisingCollator):
            def corrupt(self, rows):
                targets = [tokens for tokens, boundaries, key in rows]
                return [tokens[::-1] for tokens in targets], targets

        batch = Reverse(tokenizer, max_length=128)(texts[:2])

    `docs/new-objective.md` has a full example.

    Args:
        tokenizer: A fast `transformers` tokenizer with an end token.
        max_length: The longest row, special tokens included.
        decoder_start_token_id: The decoder's first input. By default the target's last token.
        text_column: The field that holds the text, in rows that are dicts.
        pad_to_multiple_of: Round the batch's width up to a multiple of this, but not beyond `max_length`.
        seed: The seed of the noise.
        return_tensors: "pt" for PyTorch's tensors, or "np" for NumPy's arrays.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int = 512,
        *,
        decoder_start_token_id: int | None = None,
        text_column: str = "text",
        pad_to_multiple_of: int | None = None,
        seed: int = 0,
        return_tensors: str = "pt",
    ) -> None:
        super().__init__(tokenizer, max_length, text_column, pad_to_multiple_of, seed, return_tensors)
        if not self.token_template.after:
            raise InputError("The tokenizer has no end token, so a decoder could not stop. Set its eos_token.")
        self.decoder_start_token_id = decoder_start_token_id

    def corrupt(self, rows: Rows) -> tuple[RaggedOrRows, RaggedOrRows]:
        """Return the sources and the targets, without special tokens. Each is a list of rows, or (tokens, offsets).

        Args:
            rows: The batch. Iterating gives each row's tokens, boundaries and random key. Draw noise only from that
                key, so that a resumed run gets the same noise.
        """
        raise NotImplementedError

    def collate(self, rows: Rows) -> Collated:
        segmented = Rows(rows.tokens, rows.offsets, lambda: self.boundaries(rows), True, rows.keys)
        source, target = (side if isinstance(side, tuple) else concatenate(side) for side in self.corrupt(segmented))
        before, after = self.special_tokens(rows, target[1])
        width = self.width(row_lengths(target[1], before, after))
        shifted = pad_rows(*target, np.hstack([self._starts(rows), before]), after[:, :-1].copy(), width, self.pad_id)
        return self.encoder_inputs(source, *self.special_tokens(rows, source[1])) | {
            "decoder_input_ids": torch.from_numpy(shifted),
            "labels": torch.from_numpy(pad_rows(*target, before, after, width, IGNORE_INDEX)),
        }

    def _starts(self, rows: Rows) -> np.ndarray:
        """The decoder's first inputs, as a column. BART and both mBARTs start with the target's last token."""
        if self.decoder_start_token_id is None:
            return self.token_template.for_rows(len(rows), self.languages(rows))[1][:, -1:]
        return np.full((len(rows), 1), self.decoder_start_token_id, np.int64)
