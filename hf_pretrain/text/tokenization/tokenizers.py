"""Load a tokenizer by name, or train one."""

import collections
import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from ...errors import InputError, explain_remote_code, explain_unfinished_run, first_line
from ..characters import is_han
from ..lots import sample_passages
from .pipeline import drop_token_types, for_prompts, with_published_rules

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Kind = Literal["auto", "bpe", "wordpiece"]
T5_TOKENS = [*(f"<extra_id_{number}>" for number in range(100)), "[R]", "[S]", "[X]"]
TOKENIZER_FILES = (  # What `save_pretrained` may write.
    "tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json chat_template.jinja vocab.txt "
    "vocab.json merges.txt tokenizer.model *piece*.model"
).split()
_TRAINING_CHARS = 50_000_000  # More text than this barely changes a vocabulary.
_SURVEYED_CHARS = 2_000_000

END_OF_TURN = "<|im_end|>"
# ChatML. TRL's `assistant_only_loss` trains on what the `generation` block encloses.
_CHAT_TEMPLATE = """\
{%- for message in messages -%}
    {{- '<|im_start|>' + message['role'] + '\\n' -}}
    {%- if message['role'] == 'assistant' -%}
        {%- generation -%}{{- message['content'] + '<|im_end|>' -}}{%- endgeneration -%}
    {%- else -%}
        {{- message['content'] + '<|im_end|>' -}}
    {%- endif -%}
    {{- '\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}"""
_CHAT_MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def load_tokenizer(name: str, trust_remote_code: bool = False) -> "PreTrainedTokenizerBase":
    """Its `tokenizer.json` says how text is cut, even where its class would do otherwise."""
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    explain_unfinished_run(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)  # None would prompt.
    except (OSError, ValueError, ImportError) as error:
        # transformers also names these packages when the folder has no tokenizer at all.
        has_no_model_file = Path(name).is_dir() and not any(Path(name).glob("*.model"))
        if not has_no_model_file and re.search("tiktoken|sentencepiece|protobuf", str(error), re.IGNORECASE):
            raise InputError(
                f"{name} has a tokenizer.model and no tokenizer.json. To convert it, transformers needs two packages: "
                "pip install sentencepiece protobuf. If they are installed, the file is damaged, or is one of tiktoken."
            ) from error
        explain_remote_code(name, error)
        advice = "Give a Hub id, or a folder that holds a tokenizer.json."
        raise InputError(f"Cannot load the tokenizer {name!r}: {first_line(error)} {advice}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers builds this if the files are missing.
        raise InputError(f"{name} holds no vocabulary. Name a tokenizer that has a tokenizer.json.")
    if hasattr(tokenizer, "backend_tokenizer") and "auto_map" not in tokenizer.init_kwargs:
        with contextlib.suppress(OSError):  # It has no such file.
            path = cached_file(name, "tokenizer.json", local_files_only=True)
            return with_published_rules(tokenizer, Tokenizer.from_file(str(path)))
    return tokenizer


def train_tokenizer(
    texts: Iterable[str],
    vocab_size: int,
    kind: Kind = "auto",
    extra_special_tokens: Sequence[str] = (),
    causal: bool = False,
) -> "PreTrainedTokenizerBase":
    """Train a byte BPE, or a WordPiece with one token per Chinese character. `auto` picks WordPiece for Chinese.

    For a `causal` model `auto` always picks the BPE, which then has chat tokens, and no token is added to a prompt.
    `texts` is read more than once. The same texts give the same tokenizer, in any order.
    """
    total = 0

    def counted() -> Iterator[str]:
        nonlocal total
        for text in texts:
            total += len(text)
            yield text

    characters = collections.Counter("".join(sample_passages(counted(), _SURVEYED_CHARS)))
    if not total:
        raise InputError(f"Found no text in {texts}: it is empty. Check the files and --text_column.")
    if kind == "auto":
        chinese = sum(count for character, count in characters.items() if is_han(character))
        kind = "wordpiece" if chinese > 0.2 * characters.total() and not causal else "bpe"
    limit = float(_TRAINING_CHARS)
    if causal:  # The BPE trainer's time and memory go by bytes, and Chinese has three for a character.
        limit *= characters.total() / sum(len(one.encode(errors="replace")) * n for one, n in characters.items())

    sample = texts if total <= limit else sample_passages(texts, round(limit))
    train = _train_wordpiece if kind == "wordpiece" else _train_causal_bpe if causal else _train_bpe
    tokenizer = train(sample, vocab_size, list(extra_special_tokens))
    drop_token_types(tokenizer)
    return for_prompts(tokenizer, keep_start=False) if causal else tokenizer


def _check_vocab_size(vocab_size: int, minimum: int) -> None:
    if vocab_size < minimum:
        raise InputError(f"--vocab_size {vocab_size} leaves no room for text: give at least {minimum}.")


def _train_bpe(sample: Iterable[str], vocab_size: int, extra: list[str]) -> "PreTrainedTokenizerBase":
    from transformers import PreTrainedTokenizerFast

    special = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend = _learn_merges(sample, vocab_size, splitter, [*special.values(), *extra])
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    tokens: dict[str, Any] = {f"{role}_token": token for role, token in special.items()}
    tokens["mask_token"] = AddedToken("<mask>", lstrip=True, special=True)  # It hides a word and its space.
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=extra, **tokens)


def _train_causal_bpe(sample: Iterable[str], vocab_size: int, extra: list[str]) -> "PreTrainedTokenizerBase":
    """With no normalizer and no unknown token, every text decodes to itself."""
    from transformers import PreTrainedTokenizerFast

    end, pad, extra = "<|endoftext|>", "<|pad|>", ["<|im_start|>", END_OF_TURN, *extra]
    # SmolLM's rule, which llama.cpp knows. Qwen2's joins a Chinese comma to the next word: that saved up to 7% of the
    # tokens, and cost a tiny model 1 to 3% more bits per byte.
    digits = pre_tokenizers.Digits(individual_digits=True)
    splitter = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    backend = _learn_merges(sample, vocab_size, splitter, [end, pad, *extra], _CHAT_MARKUP)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=end,
        pad_token=pad,
        extra_special_tokens=extra,
        chat_template=_CHAT_TEMPLATE,
        clean_up_tokenization_spaces=False,
    )


def _learn_merges(
    texts: Iterable[str],
    vocab_size: int,
    splitter: pre_tokenizers.PreTokenizer,
    special: list[str],
    ordinary: Sequence[str] = (),
) -> Tokenizer:
    """A byte BPE. Its `ordinary` added tokens occur in text, and stay when special ones are skipped in decoding."""
    _check_vocab_size(vocab_size, 256 + len(special) + len(ordinary))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(ordinary),
        min_frequency=2,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.add_tokens(list(ordinary))
    return backend


def _train_wordpiece(sample: Iterable[str], vocab_size: int, extra: list[str]) -> "PreTrainedTokenizerBase":
    """Characters by frequency, then whole Latin words. The library's own trainer gives other ids on every run."""
    from transformers import BertTokenizer

    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *extra]
    _check_vocab_size(vocab_size, len(special) + 16)
    normalizer, splitter = normalizers.BertNormalizer(lowercase=False), pre_tokenizers.BertPreTokenizer()
    words = collections.Counter[str]()
    for text in sample:
        words.update(word for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))
    pieces = collections.Counter[str]()
    for word, count in words.items():
        for piece in [word[0], *(f"##{character}" for character in word[1:])]:
            pieces[piece] += count
    common = [word for word in by_frequency(words) if len(word) > 1 and words[word] >= 5]
    tokens = list(dict.fromkeys([*special, *by_frequency(pieces), *common]))[:vocab_size]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return BertTokenizer(vocab=vocabulary, do_lower_case=False, extra_special_tokens=extra)


def by_frequency(counts: collections.Counter[str]) -> list[str]:
    return sorted(counts, key=lambda text: (-counts[text], text))
