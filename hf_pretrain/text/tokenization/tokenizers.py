"""Load a tokenizer by name, or train one."""

import collections
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from ...errors import InputError, explain_remote_code, first_line
from ..characters import is_han

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Kind = Literal["auto", "bpe", "wordpiece"]
T5_TOKENS = [*(f"<extra_id_{number}>" for number in range(100)), "[R]", "[S]", "[X]"]
_TRAINING_CHARS = 50_000_000  # More text than this barely changes a vocabulary.
_PASSAGE_CHARS = 10_000


def load_tokenizer(name: str, trust_remote_code: bool = False) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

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
    return tokenizer


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, kind: Kind = "auto", extra_special_tokens: Sequence[str] = ()
) -> "PreTrainedTokenizerBase":
    """Train a byte BPE, or a WordPiece with one token per Chinese character. `auto` picks WordPiece for Chinese.

    `texts` is read more than once. The same texts always give the same tokenizer.
    """
    characters = collections.Counter[str]()
    total = 0
    for text in texts:
        total += len(text)
        if total - len(text) < _TRAINING_CHARS // 25:
            characters.update(text)
    if not total:
        raise InputError(f"Found no text in {texts}: it is empty. Check the files and --text_column.")
    if kind == "auto":
        chinese = sum(count for character, count in characters.items() if is_han(character))
        kind = "wordpiece" if chinese > 0.2 * characters.total() else "bpe"

    def sample() -> Iterator[str]:
        """All the text, or passages drawn at random: a stride could skip one of two languages that take turns."""
        if total <= _TRAINING_CHARS:
            return iter(texts)
        generator = random.Random(0)
        passages = (text[at : at + _PASSAGE_CHARS] for text in texts for at in range(0, len(text), _PASSAGE_CHARS))
        return (passage for passage in passages if generator.random() < _TRAINING_CHARS / total)

    train = _train_wordpiece if kind == "wordpiece" else _train_bpe
    tokenizer = train(sample, vocab_size, list(extra_special_tokens))
    drop_token_types(tokenizer)
    return tokenizer


def drop_token_types(tokenizer: "PreTrainedTokenizerBase") -> None:
    """Stop returning `token_type_ids`, also once saved. No text objective trains them, and `generate` rejects them."""
    names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names


def without_template(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """A copy for a causal model. It adds no special tokens to a prompt: an end token would start a new document."""
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.post_processor = processors.TemplateProcessing("$A")
    roles = {f"{role}_token": getattr(tokenizer, f"{role}_token") for role in ("pad", "unk", "mask")}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=tokenizer.eos_token or tokenizer.sep_token, **roles
    )


def _check_vocab_size(vocab_size: int, minimum: int) -> None:
    if vocab_size < minimum:
        raise InputError(f"--vocab_size {vocab_size} leaves no room for text: give at least {minimum}.")


def _train_bpe(sample: Callable[[], Iterator[str]], vocab_size: int, extra: list[str]) -> "PreTrainedTokenizerBase":
    from transformers import PreTrainedTokenizerFast

    special = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
    _check_vocab_size(vocab_size, 256 + len(special) + len(extra))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[*special.values(), *extra],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sample(), trainer)
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    tokens: dict[str, Any] = {f"{role}_token": token for role, token in special.items()}
    tokens["mask_token"] = AddedToken("<mask>", lstrip=True, special=True)  # It hides a word and its space.
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=extra, **tokens)


def _train_wordpiece(
    sample: Callable[[], Iterator[str]], vocab_size: int, extra: list[str]
) -> "PreTrainedTokenizerBase":
    """Characters by frequency, then whole Latin words. The library's own trainer gives other ids on every run."""
    from transformers import BertTokenizer

    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *extra]
    _check_vocab_size(vocab_size, len(special) + 16)
    normalizer, splitter = normalizers.BertNormalizer(lowercase=False), pre_tokenizers.BertPreTokenizer()
    words = collections.Counter[str]()
    for text in sample():
        words.update(word for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))
    pieces = collections.Counter[str]()
    for word, count in words.items():
        for piece in [word[0], *(f"##{character}" for character in word[1:])]:
            pieces[piece] += count
    common = [word for word, count in words.most_common() if len(word) > 1 and count >= 5]
    tokens = list(dict.fromkeys([*special, *(piece for piece, _ in pieces.most_common()), *common]))[:vocab_size]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return BertTokenizer(vocab=vocabulary, do_lower_case=False, extra_special_tokens=extra)
