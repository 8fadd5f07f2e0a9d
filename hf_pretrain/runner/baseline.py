"""The "before" of a run from trained weights: the published model, with its own tokenizer, on the held-out text.

Usually that is the evaluation at step 0. But new tokens, 4 bits or another config make the model worse before it
trains, which would flatter the run. Then the published model is loaded once more, and measured apart.

A checkpoint's `baseline` has `rows`, a digest of the held-out rows, and `results` if they were measured apart.
"""

import gc
import logging
import math
import re
from collections.abc import Iterator, Mapping
from typing import cast

import torch
from accelerate import cpu_offload
from accelerate.utils import patch_environment
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..checkpointing.carried import choose_stored_head
from ..checkpointing.metadata import CheckpointMetadata
from ..checkpointing.pretrained import load_config, load_pretrained
from ..collators.base import Collator
from ..collators.causal import DataCollatorForCausalLM
from ..compat.deepspeed import without_zero3_init
from ..data.held_out.rows import HeldOutStream
from ..data.sampling.stream import SampleStream
from ..distributed.collectives import rank, world_size
from ..distributed.topology import Topology
from ..errors import InputError
from ..evaluation.evaluation import Evaluation
from ..evaluation.held_out_loss import held_out_loss
from ..evaluation.tasks import Tasks
from ..interfaces import CollateFn, Json
from ..loss.computer import LossComputer
from ..metrics.results import as_columns, results_table
from ..modeling.token_ids import ids_of
from ..storage import digest
from ..text.display import Lines
from ..text.tokenization.vocabulary import Vocabulary
from ..training.checks.isolation import check_causality
from ..training.checks.setup import check_model
from ..training.compilation import blocks_of
from .model import ModelBuilder
from .settings.arguments import RecipeArguments

logger = logging.getLogger(__name__)

_USABLE = 0.7  # Of a GPU's free memory.
_OFFLOADED_ROWS = 4  # So many times the rows share each copy of a block to the GPU.


def find_baseline(
    builder: ModelBuilder,
    metadata: CheckpointMetadata,
    collator: CollateFn,
    held_out: SampleStream,
    tasks: Tasks | None,
) -> Json:
    """Every rank must call this."""
    stored, grew = metadata.baseline, bool(metadata.origin and metadata.origin.added_ids)
    args, parts = builder.args, held_out.parts if isinstance(held_out, HeldOutStream) else {"": held_out}
    rows = digest({name: [len(part), part.fingerprint()] for name, part in parts.items()}, _pooled(held_out))
    if stored.get("rows") == rows:
        return stored
    changes = args.load_in_4bit, args.config_overrides, metadata.short_length, stored
    is_changed = isinstance(collator, Collator) and any(changes)
    if not (grew or is_changed):
        return {"rows": rows}
    own = builder.own_tokenizer() if grew else builder.tokenizer
    if own is None or (grew and not isinstance(collator, DataCollatorForCausalLM)):
        logger.info("The results will have no 'before': with other tokens, this objective's loss cannot be compared.")
        return {"rows": rows, "results": {}}
    logger.info("Evaluating %s as it was published.", args.model_name_or_path)
    devices = [args.device] if args.device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        try:
            results = _measure(builder, own, collator, held_out, tasks)
        except InputError as error:  # Without the run's --config_overrides, it may not suit the recipe.
            logger.info("The results will have no 'before', since the published model cannot be scored: %s", error)
            results = {}
    gc.collect()
    torch.cuda.empty_cache()
    if results := {f"eval_{name}": value for name, value in results.items()}:
        logger.info(Lines(["The published model, with its own tokenizer:", *as_columns(results_table({}, results))]))
    comparable = re.compile("eval_task_.*|.*bits_per_byte" if grew else ".*")
    kept = {name: value for name, value in results.items() if comparable.fullmatch(name)}
    return {"rows": rows, "results": kept}


def _measure(
    builder: ModelBuilder,
    own: PreTrainedTokenizerBase,
    collator: CollateFn,
    held_out: SampleStream,
    tasks: Tasks | None,
) -> dict[str, float]:
    args, model = builder.args, _published(builder)
    batch = args.eval_batch_size * (_OFFLOADED_ROWS if _place(model, args) else 1)
    if isinstance(collator, DataCollatorForCausalLM):
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or args.max_length
        longest = min(positions if positions > 0 else args.max_length, own.model_max_length)
        parts = held_out.parts if isinstance(held_out, HeldOutStream) else {"": held_out}
        rows = {name: list(_own_rows(part, collator, Vocabulary.of(own), longest)) for name, part in parts.items()}
        held_out = HeldOutStream(rows, max(map(len, rows.values())), _pooled(held_out))
        width = max(len(row["input_ids"]) for part in rows.values() for row in part)
        batch = max(batch * args.max_length // width, 1)
        collator = DataCollatorForCausalLM(own, max(width, 4), collator.isolate_documents)
    else:
        check_model(model, collator, rows_fill=True)
    computer = LossComputer(model, args.chunked_loss, collator)
    computer.fuses = False
    with torch.autocast(args.device.type, builder.compute_dtype, enabled=builder.compute_dtype != torch.float32):
        check_causality(model, collator, args.device)
        computer.check_head(args.device)
        where = Topology("ddp", rank(), world_size()), args.device, batch  # Each rank has the whole of this model.
        evaluation = Evaluation(computer, collator, held_out, *where, lambda: None, lambda: None)
        return evaluation.run([held_out_loss, tasks.where_possible] if tasks else [held_out_loss])


def _published(builder: ModelBuilder) -> PreTrainedModel:
    args, name = builder.args, str(builder.args.model_name_or_path)
    config, options = load_config(name, args.trust_remote_code), builder.options() | {"dtype": builder.compute_dtype}
    choose_stored_head(config, name)
    with without_zero3_init(), patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        return load_pretrained(builder.loader(config), name, config, options).model


def _place(model: PreTrainedModel, args: RecipeArguments) -> bool:
    """Returns whether the blocks stay on the host, and visit the GPU one at a time. Then any model fits."""
    free = torch.cuda.mem_get_info(args.device)[0] if args.device.type == "cuda" else math.inf
    is_offloaded = free < math.inf and (args.load_in_4bit or model.get_memory_footprint() > _USABLE * free)
    for block in blocks_of(model) if is_offloaded else ():
        cpu_offload(block, args.device)
    for tensor in [*model.parameters(), *model.buffers()]:
        if not tensor.is_meta:
            tensor.data = tensor.data.to(args.device)
    return is_offloaded


def _own_rows(part: SampleStream, collator: DataCollatorForCausalLM, own: Vocabulary, longest: int) -> Iterator[Json]:
    """The same text in the published tokens. A row that is then too long for the model is cut, and no token is lost."""
    rows = [cast(Mapping[str, object], row) for row in part.__getitems__(range(len(part)))]
    ids = [collator([row])["input_ids"][0].numpy() for row in rows]
    start = ids_of(collator).start
    for row in collator.vocabulary.in_older_tokens(map(collator.trim, ids), own):
        first = [start] if row[0] == start and longest > 2 else []
        text, step = row[len(first) :], longest - max(len(first), 1)
        for at in range(0, len(text) - (not first), step):
            yield {"input_ids": first + text[at : at + longest - len(first)]}


def _pooled(held_out: SampleStream) -> list[str]:
    return held_out.pooled if isinstance(held_out, HeldOutStream) else [""]
