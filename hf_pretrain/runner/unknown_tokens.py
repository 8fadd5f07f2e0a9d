"""Measure how much of a run's text its tokenizer cannot spell."""

import numpy as np

from ..arithmetic import ceil_div
from ..data.corpus.concatenated import ConcatenatedTokens
from ..data.corpus.token_corpus import TokenCorpus
from ..errors import InputError
from .settings.arguments import RecipeArguments

_MOST_UNKNOWN = 0.05
_BLOCK, _BLOCKS = 1 << 12, 256


def unknown_share(corpus: TokenCorpus, unknown: int) -> float:
    """By blocks from all over the corpus."""
    starts = np.arange(0, corpus.num_tokens, _BLOCK * ceil_div(corpus.num_tokens, _BLOCK * _BLOCKS))
    every = ConcatenatedTokens(corpus.files)
    pieces, offsets = every.locate(starts, np.minimum(_BLOCK, corpus.num_tokens - starts))
    return round(float(np.mean(every.tokens(pieces, int(offsets[-1])) == unknown)), 6)


def check_unknown_share(name: str, share: float, args: RecipeArguments) -> None:
    if share <= _MOST_UNKNOWN:
        return
    advice = "Give --add_unknown_characters, here or to `hf-pretrain prepare`, or "
    if not (args.train_file or args.dataset_name):
        advice = "Evaluate on text that its tokenizer can spell."
    elif args.model_name_or_path:
        advice += "give --extend_vocab."
    elif args.tokenizer_name:
        advice += "name another --tokenizer_name."
    else:
        advice += "train a tokenizer that can spell any text, with --tokenizer_kind bpe."
    raise InputError(
        f"{share:.1%} of the tokens of {name} are the unknown token, so the model would see too little of the text. "
        + advice
    )
