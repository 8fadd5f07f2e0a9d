"""The one place that decides the start, end and decoder-start ids, for the batches and for all that is saved."""

import logging
from typing import NamedTuple

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from ..collators.base import Collator
from ..collators.causal import DataCollatorForCausalLM
from ..collators.denoising import DenoisingCollator
from ..text.tokenization.tokenizers import END_OF_TURN
from .facts import bare_model, config_of

logger = logging.getLogger(__name__)


class TokenIds(NamedTuple):
    """Each is None where the batches have no such token."""

    start: int | None  # What the tokenizer puts before a text, and so what begins each document or target.
    end: int | None  # What ends a target, or separates documents. Generation stops at it.
    decoder_start: int | None  # The decoder's first input. None if it depends on the row's language, as in mBART.


def ids_of(collator: Collator) -> TokenIds:
    """The ids that the collator's batches have. The tokenizer's own template gives the first two."""
    template = collator.token_template
    languages = set(template.languages.values())
    start = next((token for token in template.before[:1] if token not in languages), None)
    end = next((token for token in reversed(template.after) if token not in languages), None)
    if not isinstance(collator, DenoisingCollator):
        is_causal = isinstance(collator, DataCollatorForCausalLM)
        return TokenIds(start, collator.vocabulary.separator if is_causal else end, None)
    if collator.decoder_start_token_id is None:  # The target's last token.
        return TokenIds(start, end, None if template.after[-1] in languages else template.after[-1])
    return TokenIds(start, end, collator.decoder_start_token_id)


def adopt_decoder_start(model: torch.nn.Module, collator: object, has_weights: bool) -> None:
    """Start the decoder with the id that the model has learnt to expect, and that its own code would use."""
    config = config_of(bare_model(model))
    if config is None or not isinstance(collator, DenoisingCollator) or collator.token_template.languages:
        return
    own_start = getattr(getattr(config, "decoder", None), "bos_token_id", None)  # T5Gemma shifts labels with this.
    holders = (getattr(model, "generation_config", None), config) if has_weights else ()
    named = [own_start, *(getattr(holder, "decoder_start_token_id", None) for holder in holders)]
    start = next((token for token in named if isinstance(token, int)), None)
    is_default = collator.decoder_start_token_id in (None, collator.pad_id)  # BART's collator, and T5's.
    if is_default and start is not None and start < len(collator.vocabulary):
        collator.decoder_start_token_id = None if start == ids_of(collator).decoder_start != collator.pad_id else start


def apply_ids(model: torch.nn.Module, collator: object) -> None:
    """Put the batches' ids into the config, the generation config and the tokenizer of a model that generates."""
    bare = bare_model(model)
    config, generation = config_of(bare), getattr(bare, "generation_config", None)
    if config is None or generation is None or not isinstance(collator, DenoisingCollator | DataCollatorForCausalLM):
        return
    ids = ids_of(collator)
    wanted = {"bos_token_id": ids.start, "eos_token_id": ids.end, "decoder_start_token_id": ids.decoder_start}
    wanted = {name: token for name, token in wanted.items() if token is not None}
    changed, has_languages = set(), bool(collator.token_template.languages)
    for target in (config, *sub_configs(config), generation):
        forced = {"forced_eos_token_id": ids.end, "forced_bos_token_id": ids.start}
        forced = {k: v for k, v in forced.items() if getattr(target, k, None) is not None and not has_languages}
        own = {k: v for k, v in wanted.items() if target in (config, generation) or hasattr(target, k)}
        changed |= {name for name, token in (own | forced).items() if _set_id(target, name, token)}
    name_roles(collator.tokenizer, ids)
    if changed:
        logger.info("Changed the model's %s to what its batches have: %s.", ", ".join(sorted(changed)), wanted)


def stop_at_end_of_turn(model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase) -> None:
    """For fresh weights with a chat template: after fine-tuning on chats, `generate` stops when a turn ends."""
    generation, end = getattr(model, "generation_config", None), tokenizer.get_added_vocab().get(END_OF_TURN)
    if generation and end is not None and END_OF_TURN in str(tokenizer.chat_template) and tokenizer.eos_token_id != end:
        generation.eos_token_id = [tokenizer.eos_token_id, end]


def sub_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The configs of a model's text parts, such as T5Gemma's encoder and decoder."""
    parts = (getattr(config, name, None) for name in ("encoder", "decoder", "text_config"))
    return [part for part in parts if isinstance(part, PreTrainedConfig)]


def _set_id(target: PreTrainedConfig | GenerationConfig, name: str, token: int | None) -> bool:
    """Returns whether it replaced another id. A list of stop tokens keeps its others."""
    current = getattr(target, name, None)
    if current == token or (isinstance(current, list) and token in current):
        return False
    setattr(target, name, [token, *current] if isinstance(current, list) and name == "eos_token_id" else token)
    return current is not None


def name_roles(tokenizer: PreTrainedTokenizerBase, ids: TokenIds) -> None:
    """A BERT tokenizer calls them cls and sep. The Trainer, and other tools, look for bos and eos."""
    for role, token in (("bos_token", ids.start), ("eos_token", ids.end)):
        if token is not None and getattr(tokenizer, role) is None:
            setattr(tokenizer, role, tokenizer.convert_ids_to_tokens(token))
