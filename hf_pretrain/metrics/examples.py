"""Decode a batch's rows and the model's outputs, for previews."""

import re

import torch
from transformers import PreTrainedTokenizerBase

from ..interfaces import Batch, DescribesRows
from ..modeling.facts import config_of, is_causal
from ..noise.padding import IGNORE_INDEX
from ..text.display import readable
from .step_stats import reach

_GENERATED_TOKENS = 64
_PROMPT_TOKENS, _CONTINUED_TOKENS = 32, 12  # Each generated token is a forward pass.
_GREEDY = {"do_sample": False, "num_beams": 1, "no_repeat_ngram_size": 0, "max_length": None, "use_cache": True}


def shown(tokenizer: PreTrainedTokenizerBase, ids: torch.Tensor, limit: int | None) -> str:
    """Decoded text. A row of byte tokens may begin or end inside a character, which is then left out."""
    text = readable(tokenizer, ids.tolist(), limit)
    return re.sub(r"^(<[^<>]+>)?\ufffd+|\ufffd+$", r"\1", text)


def describe_row(
    collator: object, tokenizer: PreTrainedTokenizerBase, batch: Batch, row: int, limit: int | None
) -> dict[str, str]:
    """A row's source, decoder input (if it has one) and target, decoded."""
    labels = batch["labels"][row].reshape(-1)
    ids = {"source": _source(batch, row)}
    if "decoder_input_ids" in batch:
        ids["decoder input"] = batch["decoder_input_ids"][row][: reach(labels != IGNORE_INDEX)]
    texts = {name: shown(tokenizer, value, limit) for name, value in (ids | {"target": labels}).items()}
    return texts | (collator.describe(batch, row) if isinstance(collator, DescribesRows) else {})


def model_outputs(model: torch.nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
    """For a batch of one row: greedy decoding where the model generates, and else its best guess at each label."""
    labels, source, config = batch["labels"], _source(batch, 0)[None], config_of(model)
    generate = getattr(model, "generate", None)
    if generate and config and config.is_encoder_decoder:
        # The first token of the decoder's input carries mBART's language.
        start = batch["decoder_input_ids"][:, :1] if "decoder_input_ids" in batch else None
        length = min(labels.shape[1], _GENERATED_TOKENS)
        return {"output": generate(input_ids=source, decoder_input_ids=start, max_new_tokens=length, **_GREEDY)[0, 1:]}
    if generate and is_causal(model):
        cut = max(min(source.shape[1] // 2, _PROMPT_TOKENS), 1)
        prompt, rest = source[:, :cut], source[0, cut : cut + _CONTINUED_TOKENS]
        output = generate(
            input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=max(len(rest), 1), **_GREEDY
        )
        return {"source": prompt[0], "target": rest, "output": output[0, cut:]}
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    return {"output": model(**inputs).logits.argmax(-1)[labels != IGNORE_INDEX]}


def _source(batch: Batch, row: int) -> torch.Tensor:
    ids = batch["input_ids"][row]
    return ids[batch["attention_mask"][row] != 0] if "attention_mask" in batch else ids
