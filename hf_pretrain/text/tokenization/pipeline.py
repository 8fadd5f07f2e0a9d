"""Change the steps around a tokenizer's vocabulary, in a way that survives saving and loading.

A class such as `GPT2Tokenizer` builds those steps anew at every load, whatever `tokenizer.json` says. So a tokenizer
with other steps must be of the general class, which takes the file as it is.
"""

import json
from typing import TYPE_CHECKING

from tokenizers import Tokenizer, normalizers, processors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE = " Café ÅNG e\u0301 ﬁn don't I'LL 1999 in  2024, 3.14\tx_y(z)\r\n\n  lines \n 中文，ＡＢ１２。カナ 😀 "
_SETTINGS = (
    "chat_template clean_up_tokenization_spaces extra_special_tokens model_input_names model_max_length padding_side "
    "split_special_tokens truncation_side"
)


def with_published_rules(tokenizer: "PreTrainedTokenizerBase", published: Tokenizer) -> "PreTrainedTokenizerBase":
    """A tokenizer that cuts text as the `published` file does. It is `tokenizer` itself if that does so already."""
    loaded = tokenizer.backend_tokenizer
    if hasattr(tokenizer, "src_lang"):  # Only the own classes of mBART and NLLB know their languages.
        return tokenizer
    if all(isinstance(one.normalizer, normalizers.BertNormalizer) for one in (loaded, published)):
        published.normalizer = loaded.normalizer  # `tokenizer_config.json` sets it, with such as do_lower_case.
    if _cut(loaded) == _cut(published):
        return tokenizer
    spec, rules = json.loads(loaded.to_str()), json.loads(published.to_str())
    spec |= {part: rules[part] for part in ("normalizer", "pre_tokenizer", "model", "decoder")}
    return _of_general_class(tokenizer, Tokenizer.from_str(json.dumps(spec)))


def for_prompts(tokenizer: "PreTrainedTokenizerBase", keep_start: bool) -> "PreTrainedTokenizerBase":
    """For a causal model: no special token follows a text. After an end token, the model would begin a new document."""
    ids, is_added = map(tokenizer("a", return_special_tokens_mask=True).get, ("input_ids", "special_tokens_mask"))
    if not is_added or not is_added[-1] or all(is_added):
        return tokenizer
    start = [(str(tokenizer.convert_ids_to_tokens(one)), one) for one in ids[: is_added.index(0)] if keep_start]
    single = [*(token for token, _ in start), "$A"]
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.post_processor = processors.TemplateProcessing(single, [*single, "$B"], start)
    general = _of_general_class(tokenizer, backend)
    general.eos_token = tokenizer.eos_token or tokenizer.sep_token
    drop_token_types(general)
    return general


def drop_token_types(tokenizer: "PreTrainedTokenizerBase") -> None:
    """Stop returning `token_type_ids`, also once saved. No text objective trains them, and `generate` rejects them."""
    names = [name for name in tokenizer.model_input_names if name != "token_type_ids"]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names


def _cut(backend: Tokenizer) -> tuple[list[int], list[int | None]]:
    """The edges of words count too: new tokens are learnt within them."""
    encoding = backend.encode(_PROBE, add_special_tokens=False)
    size = sum(encoding.attention_mask)
    return encoding.ids[:size], encoding.word_ids[:size]


def _of_general_class(tokenizer: "PreTrainedTokenizerBase", backend: Tokenizer) -> "PreTrainedTokenizerBase":
    from transformers import PreTrainedTokenizerFast

    settings = {name: getattr(tokenizer, name) for name in _SETTINGS.split()}
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}  # With such as `lstrip`.
    tokens = {role: added.get(token, token) for role, token in tokenizer.special_tokens_map.items()}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings | tokens)
