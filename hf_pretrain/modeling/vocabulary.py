"""Give a trained model rows for the tokens that its tokenizer has gained."""

from typing import cast

import torch
from transformers import PreTrainedModel

from ..compat.deepspeed import gathered
from ..text.tokenization.vocabulary import Vocabulary

# The weight of each piece, relative to the piece before it. The model has learnt to predict the first piece.
_DECAY = 0.5


def add_rows(model: PreTrainedModel, vocabulary: Vocabulary, size: int) -> None:
    """Start the rows of the ids from `size` on, each from the older tokens that spell it."""
    if len(vocabulary) > embedding_rows(model):
        devices = [model.device] if model.device.type == "cuda" else []
        with torch.random.fork_rng(devices):  # It draws rows, all of which are replaced below.
            _resize(model, len(vocabulary))
    pieces, tables = vocabulary.older_pieces(size), _token_tables(model)
    with torch.no_grad(), gathered(tables):
        for table in tables:
            average = table[:size].mean(0)
            for index, ids in enumerate(pieces, size):
                weights = _DECAY ** torch.arange(len(ids), dtype=table.dtype, device=table.device)
                table[index] = weights @ table[ids] / weights.sum() if ids else average


def embedding_rows(model: PreTrainedModel) -> int:
    return cast(torch.nn.Embedding, model.get_input_embeddings()).num_embeddings


def _resize(model: PreTrainedModel, rows: int) -> None:
    """An encoder or a decoder may have an embedding of its own, which transformers would replace or pass over."""
    shared = model.get_input_embeddings().weight
    untied = [half for half in _halves(model) if half.get_input_embeddings().weight is not shared]
    embeddings = [half.resize_token_embeddings(rows, mean_resizing=False) for half in untied]
    model.resize_token_embeddings(rows, mean_resizing=False)
    for half, embedding in zip(untied, embeddings, strict=True):
        half.set_input_embeddings(embedding)
    for config in (model.config, *(getattr(model.config, half, None) for half in ("encoder", "decoder"))):
        if config is not None and hasattr(config, "vocab_size"):  # Else the saved model would not load.
            config.vocab_size = rows


def _halves(model: PreTrainedModel) -> list[PreTrainedModel]:
    return [model.get_encoder(), model.get_decoder()] if model.config.is_encoder_decoder else []


def _token_tables(model: PreTrainedModel) -> list[torch.Tensor]:
    """The weights and biases that have a row for each token, tied ones once."""
    modules = [model.get_input_embeddings(), model.get_output_embeddings()]
    modules += [half.get_input_embeddings() for half in _halves(model)]
    tables = [getattr(module, name, None) for module in modules for name in ("weight", "bias")]
    if hasattr(model, "final_logits_bias"):
        tables.append(model.get_buffer("final_logits_bias")[0])
    return list({id(table): table for table in tables if table is not None}.values())
