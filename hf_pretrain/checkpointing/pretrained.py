"""Load a model from anything that names one: a Hub id, a saved model, or any of our checkpoints."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from ..errors import explain_remote_code
from ..interfaces import ModelLoader
from ..modeling.facts import wants_hub_kernels
from ..modeling.lora import ADAPTER_CONFIG
from ..storage import read_json
from .manifest import SETTINGS, read_settings
from .stored_tensors import SHARDS
from .weights import load_weights


def load_config(name: str, trust_remote_code: bool) -> PreTrainedConfig:
    is_bare_adapter = Path(name, ADAPTER_CONFIG).exists() and not Path(name, "config.json").exists()
    source = _base_of(Path(name)) if is_bare_adapter else name
    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    except ValueError as error:
        explain_remote_code(name, error)
        raise


def load_pretrained(
    loader: ModelLoader, name: str, config: PreTrainedConfig, options: dict[str, Any]
) -> tuple[PreTrainedModel, set[str]]:
    """The model in fp32, and the names of the weights that it did not find. An adapter is merged into its base."""
    folder = Path(name)
    if (folder / SHARDS).is_dir() and not (folder / ADAPTER_CONFIG).exists():
        is_auto = not issubclass(loader, PreTrainedModel)
        model = loader.from_config(config, dtype=torch.float32, **options) if is_auto else loader(config)
        load_weights(model, folder, torch.device("cpu"))
        return model, set()
    if not (folder / ADAPTER_CONFIG).exists():
        options = options | {"config": config, "dtype": torch.float32, "use_kernels": wants_hub_kernels()}
        model, report = loader.from_pretrained(name, output_loading_info=True, **options)
        return model, set(report["missing_keys"])

    from peft import PeftConfig, get_peft_model

    text, base = config.get_text_config(), _base_of(folder)
    base_config = load_config(base, options.get("trust_remote_code", False))
    rows, text.vocab_size = text.vocab_size, base_config.get_text_config().vocab_size
    model, missing = load_pretrained(loader, base, config, options)
    if rows != text.vocab_size:
        model.resize_token_embeddings(rows, mean_resizing=False)  # The adapter has the new rows.
    settings = PeftConfig.from_pretrained(name)
    settings.base_model_name_or_path = None
    wrapped = get_peft_model(model, settings)
    load_weights(wrapped, folder, torch.device("cpu"))
    return wrapped.merge_and_unload().requires_grad_(), missing


def _base_of(adapter: Path) -> str:
    """An adapter names a local base model only by the last part of its path. Its run's settings have the rest."""
    name = read_json(adapter / ADAPTER_CONFIG)["base_model_name_or_path"]
    path = read_settings(adapter.parent / SETTINGS).get("model_name_or_path")
    return path if path and Path(path).resolve().name == name else name
