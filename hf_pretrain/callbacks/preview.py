"""Show what the model is fed, and what it makes of it."""

import logging
from collections.abc import Iterator, Mapping, Sized
from typing import cast

import torch
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerControl, TrainerState, TrainingArguments

from ..compat.modules import model_of, uncompiled
from ..compat.stock_trainer import TrainerHooks
from ..data.held_out.rows import HeldOutStream
from ..data.sampling.sample import with_key
from ..interfaces import Batch, HasNoiseSettings, MapDataset, tokenizer_of
from ..metrics.examples import describe_row, model_outputs, shown
from ..metrics.meters import show
from ..modeling.probing import probing
from .base import AttachedCallback
from .trackers import reports_to

logger = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 400


class PreviewCallback(AttachedCallback):
    """Prints the first batch, and at each evaluation a few fixed texts beside the model's output, also to wandb.

        trainer = Trainer(model, args, collator, stream, callbacks=[PreviewCallback()])

    It changes neither the run's data nor its random state.

    Args:
        num_examples: How many texts to show at each evaluation, and at least one from each corpus.
    """

    def __init__(self, num_examples: int = 3) -> None:
        self.num_examples = num_examples
        self._wants_batch = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        super().on_train_begin(args, state, control)
        self._wants_batch = True
        if self.run is None:
            TrainerHooks.of(self.trainer).after_micro_batch["preview"] = self.on_micro_batch

    def on_micro_batch(self, batch: Batch, loss: torch.Tensor) -> None:
        wanted, self._wants_batch = self._wants_batch, False
        if wanted and "labels" in batch and (tokenizer := self._tokenizer()) is not None:
            row = describe_row(self.trainer.data_collator, tokenizer, batch, 0, _SHOWN_CHARACTERS)
            _show(f"The first batch has shape {list(batch['input_ids'].shape)}. Its first row:", [row])

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        loader, tokenizer = kwargs["eval_dataloader"], self._tokenizer()
        if tokenizer is None or not isinstance(loader, DataLoader) or not isinstance(loader.dataset, Sized):
            return
        # On every rank, since a sharded model needs them all.
        examples = [
            ({"corpus": name} if name else {}) | self._example(loader, dataset, index, tokenizer)
            for name, dataset, index in self._choose(cast(MapDataset, loader.dataset))
        ]
        if not examples:
            return
        _show(f"Examples at step {state.global_step}:", examples)
        if reports_to(args, "wandb") and state.is_world_process_zero:
            import wandb

            if wandb.run is not None:
                table = wandb.Table(columns=list(examples[0]), data=[list(row.values()) for row in examples])
                wandb.log({"preview": table, "train/global_step": state.global_step})

    def _choose(self, dataset: MapDataset) -> Iterator[tuple[str, MapDataset, int]]:
        """Rows that are evenly spread, and from each corpus in turn."""
        several = isinstance(dataset, HeldOutStream) and len(dataset.parts) > 1
        parts: Mapping[str, MapDataset] = cast(HeldOutStream, dataset).parts if several else {"": dataset}
        for turn, (name, part) in enumerate(parts.items()):
            count = min(
                len(range(turn, self.num_examples and max(self.num_examples, len(parts)), len(parts))), len(part)
            )
            yield from ((name, part, number * len(part) // count) for number in range(count))

    def _example(
        self, loader: DataLoader[object], dataset: MapDataset, index: int, tokenizer: PreTrainedTokenizerBase
    ) -> dict[str, str]:
        trainer, row = self.trainer, dataset[index]
        model, collator, device = uncompiled(model_of(trainer)), trainer.data_collator, trainer.args.device
        if isinstance(collator, HasNoiseSettings) and getattr(row, "key", None) is None:
            row = with_key(row, index)
        with probing(model, device, training=False), torch.no_grad(), trainer.accelerator.autocast():
            batch = loader.collate_fn([row])
            try:
                outputs = model_outputs(model, {k: v.to(device) for k, v in batch.items() if torch.is_tensor(v)})
            except Exception as error:  # A model may train and yet fail to generate. That must not end its run.
                logger.warning("The example has no output, because the model failed: %r", error)
                outputs = {}
        texts = describe_row(collator, tokenizer, batch, 0, _SHOWN_CHARACTERS)
        texts.pop("decoder input", None)
        return texts | {name: shown(tokenizer, ids, _SHOWN_CHARACTERS) for name, ids in outputs.items()}

    def _tokenizer(self) -> PreTrainedTokenizerBase | None:
        tokenizer = tokenizer_of(self.trainer.data_collator) or self.trainer.processing_class
        return tokenizer if isinstance(tokenizer, PreTrainedTokenizerBase) else None


def _show(title: str, rows: list[dict[str, str]]) -> None:
    lines = [title]
    for row in rows:
        lines += [f"  {name + ':':<15}{text}" for name, text in row.items()]
        lines.append("")
    show(*lines[:-1])
