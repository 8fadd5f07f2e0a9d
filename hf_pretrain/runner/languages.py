"""The language codes of a run whose tokenizer marks each text with one, as those of mBART and NLLB do."""

from collections.abc import Sequence

from ..checkpointing.checkpoint import Checkpoint
from ..collators.base import Collator
from ..errors import InputError, first_few
from .settings.stored import recorded_settings


def require_languages(collator: Collator, checkpoint: Checkpoint | None) -> None:
    """Call this if a recipe's `--languages` is left out. A run that began without the flag keeps that setting."""
    codes = collator.token_template.languages
    began_without = checkpoint and checkpoint.position and not recorded_settings(checkpoint).get("languages")
    if codes and not getattr(collator, "language", None) and not began_without:
        raise InputError(
            f"The tokenizer marks each text with a language code, and would call all of this one "
            f"{collator.tokenizer.src_lang}. Give --languages, with one code for all files or one for each. "
            f"It has {first_few(list(codes))}."
        )


def adopt_languages(collator: Collator, languages: Sequence[str]) -> None:
    """Make the first the tokenizer's default, so that the saved one marks a text as the model has learnt it."""
    for language in languages:
        collator.token_template.language_id(language)  # Refuses an unknown code before any text is prepared.
    tokenizer = collator.tokenizer
    tokenizer.src_lang = languages[0]
    if tokenizer.tgt_lang not in (None, *languages):
        tokenizer.tgt_lang = languages[0]
