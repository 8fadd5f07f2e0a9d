"""The longest row that a starting model has been trained on. A default `max_length` stays within it."""

from huggingface_hub.errors import StrictDataclassError
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from ...checkpointing.pretrained import load_config, tokenizer_source
from ...errors import InputError
from ...interfaces import Json
from ...modeling.rope import covered_length


def within_trained_length(max_length: int, given: Json) -> int:
    """A model without RoPE, and so without `trained_length`, has its length in its tokenizer's config."""
    if not (name := given.get("model_name_or_path")):
        return max_length
    try:
        config = load_config(name, given.get("trust_remote_code", False)).get_text_config()
        by_tokenizer = get_tokenizer_config(tokenizer_source(name)).get("model_max_length")
    except (InputError, OSError, ValueError, ImportError, StrictDataclassError):  # Loading the model will explain it.
        return max_length
    return min(length for length in (max_length, covered_length(config), by_tokenizer) if length)
