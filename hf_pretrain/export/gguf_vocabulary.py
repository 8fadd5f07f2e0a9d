"""Describe a tokenizer to llama.cpp.

Its own converter knows a tokenizer by a hash of some ids, so it refuses any that has new tokens. We compare the rules
for words instead, which new tokens leave as they are.
"""

import json
import re

from gguf import GGUFWriter, TokenType
from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from ..interfaces import Json
from ..text.tokenization.vocabulary import Vocabulary

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# llama.cpp's name for each way to cut words, and whether it takes a word that is a token without merging.
_BYTE_RULES = {
    ("GPT-2", False): "gpt-2",
    ("digits GPT-2", False): "smollm",
    (QWEN2_WORDS, False): "qwen2",
    (LLAMA3_WORDS, False): "smaug-bpe",
    (LLAMA3_WORDS, True): "llama-bpe",
}


def add_vocabulary(writer: GGUFWriter, tokenizer: PreTrainedTokenizerBase, rows: int) -> None:
    """`rows` is the size of the model's tables, which may have padding."""
    spec, vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()), Vocabulary.of(tokenizer)
    model, added = spec["model"], {token["id"] for token in spec["added_tokens"]}
    tokens = vocabulary.tokens + [""] * (rows - len(vocabulary))
    rule = _BYTE_RULES.get((_word_rule(spec), bool(model.get("ignore_merges"))))
    if model.get("merges") and vocabulary.family == "bytes" and rule:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(rule)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    elif model.get("merges") and model["byte_fallback"] and _only_marks_spaces(spec):
        # llama.cpp joins the pair that gives the best-scored piece. An earlier merge is a better one.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        raise InputError(
            f"llama.cpp would not cut text as this {model['type']} tokenizer does. --format gguf covers byte BPE with "
            "the rules of GPT-2, SmolLM, Qwen2 or Llama 3, and Llama 2's SentencePiece. For a published tokenizer of "
            "another kind, export a folder and use llama.cpp's convert_hf_to_gguf.py."
        )

    def kind(index: int, token: str) -> TokenType:
        if not token:
            return TokenType.UNUSED
        if index == vocabulary.unknown or vocabulary.special[index]:
            return TokenType.CONTROL if vocabulary.special[index] else TokenType.UNKNOWN
        if vocabulary.family == "sentencepiece" and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return TokenType.BYTE
        return TokenType.USER_DEFINED if index in added else TokenType.NORMAL

    writer.add_token_list([token or f"[PAD{index}]" for index, token in enumerate(tokens)])
    writer.add_token_types([kind(index, token) for index, token in enumerate(tokens)])
    _add_roles(writer, tokenizer, vocabulary)


def _word_rule(spec: Json) -> str:
    """llama.cpp does not normalize. NFC, which Qwen has, changes too little text to refuse it for that."""
    splitter, names = spec["pre_tokenizer"] or {"type": None}, []
    for step in splitter.get("pretokenizers", [splitter]):
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            names += ["GPT-2"] * step["use_regex"]
        elif step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
            names.append(step["pattern"].get("Regex", "?"))
        else:
            names.append("digits" if step.get("individual_digits") else "?")
    return " ".join(names) if spec["normalizer"] in (None, {"type": "NFC"}) else "?"


def _only_marks_spaces(spec: Json) -> bool:
    """Whether all that it does to a text is to write each space as ▁, and perhaps to put one first."""
    steps = [*(spec["normalizer"] or {}).get("normalizers", [spec["normalizer"]]), spec["pre_tokenizer"]]
    plain = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    return any(steps) and all(not step or step in plain or step.get("split") is False for step in steps)


def _add_roles(writer: GGUFWriter, tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary) -> None:
    encoded = tokenizer("a", return_special_tokens_mask=True)
    has_start, has_end = (bool(encoded["special_tokens_mask"][at]) for at in (0, -1))
    start = encoded["input_ids"][0] if has_start else tokenizer.bos_token_id
    roles = {
        writer.add_bos_token_id: vocabulary.separator if start is None else start,  # llama.cpp would take id 11.
        writer.add_eos_token_id: vocabulary.separator,
        writer.add_pad_token_id: tokenizer.pad_token_id,
        writer.add_unk_token_id: vocabulary.unknown,
    }
    for add, index in roles.items():
        if index is not None:
            add(index)
    writer.add_add_bos_token(has_start)
    writer.add_add_eos_token(has_end)
    if template := tokenizer.chat_template:
        writer.add_chat_template(template if isinstance(template, str) else template["default"])
