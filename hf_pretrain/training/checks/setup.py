"""Check the launch, the model and the first save, before the first step."""

import contextlib
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator

import torch
from accelerate import Accelerator
from transformers import GenerationConfig

from ...distributed.collectives import check_one_job, rank
from ...distributed.topology import Topology
from ...errors import InputError, first_line
from ...interfaces import TextCollator, tokenizer_of
from ...loss.computer import KNOWN_MODELS
from ...modeling.context_parallel import obstacle_to_splitting
from ...modeling.facts import bare_model, class_name, config_of, original_class, overflows_fp16
from ...modeling.token_ids import sub_configs
from ..arguments import PretrainArguments

logger = logging.getLogger(__name__)


def check_launch(args: PretrainArguments, accelerator: Accelerator, topology: Topology, model: torch.nn.Module) -> None:
    """Refuse, or warn about, settings that Accelerate would silently ignore or change."""
    check_one_job()
    parallelism = getattr(accelerator, "parallelism_config", None)
    if parallelism is not None and parallelism.non_data_parallel_size > topology.context_size:
        raise InputError("Tensor and sequence parallelism are not supported. Use fsdp2.yaml or context_parallel.yaml.")
    if args.optimizer == "muon" and topology.is_deepspeed:
        raise InputError("Muon needs whole matrices, which DeepSpeed flattens. Use FSDP2, or --optimizer adamw.")
    if args.skip_spikes and topology.is_deepspeed:
        raise InputError("DeepSpeed takes its step inside backward, so --skip_spikes cannot stop it. Use FSDP2.")
    if args.save_only_model or args.save_on_each_node:
        raise InputError("save_only_model and save_on_each_node give checkpoints that cannot resume. Leave them out.")
    fp16, environment = args.mixed_precision == "fp16", os.environ
    warnings = {
        "fp16 was asked for, but this device has none: training runs in fp32. On a CPU, use --bf16.": (
            fp16 and accelerator.scaler is None and not topology.is_deepspeed
        ),
        "The launcher's config asks for fp16, but --bf16 wins.": (
            args.bf16 and environment.get("ACCELERATE_MIXED_PRECISION") == "fp16"
        ),
        "Gemma and T5 models overflow in fp16, and the loss is likely to become NaN. Use --bf16 or fp32.": (
            fp16 and overflows_fp16(config_of(model))
        ),
        "FSDP was asked for, but this launch cannot shard: every process holds the whole model.": (
            (args.fsdp or environment.get("ACCELERATE_USE_FSDP") == "true") and not topology.is_fsdp
        ),
        "Several CPU processes seem to have been asked for, but only one was started, as happens with MULTI_CPU. "
        "Use accelerate_configs/cpu2.yaml, torchrun or mpirun.": (
            accelerator.num_processes == 1 and "KMP_AFFINITY" in environment and "MASTER_ADDR" in environment
        ),
        f"{args.n_gpu} GPUs are driven from one process, which is slow. Start with accelerate launch.": args.n_gpu > 1,
    }
    for message, applies in warnings.items():
        if applies and rank() == 0:
            logger.warning(message)


def widen_weights(model: torch.nn.Module, accelerator: Accelerator, topology: Topology) -> None:
    """In 16 bits most updates are rounded away. `from_pretrained` keeps a checkpoint's bfloat16 by default."""
    narrow = [one for one in model.parameters() if one.dtype in (torch.bfloat16, torch.float16)]
    if topology.is_deepspeed or topology.is_fsdp or not any(one.requires_grad for one in narrow):
        return
    for parameter in narrow:
        if parameter.requires_grad or accelerator.mixed_precision == "no":  # Only autocast can mix the two types.
            parameter.data = parameter.data.float()
    if rank() == 0:
        logger.info("The weights were in 16 bits, and train in fp32. With bf16=True, the steps compute in 16 bits.")


def check_model(model: torch.nn.Module, collator: object, *, rows_fill: bool = False) -> None:
    """Check the collator's ids and length against the model. With `rows_fill`, rows do reach `max_length`."""
    if not isinstance(collator, TextCollator) or (config := config_of(model)) is None:
        return
    config = config.get_text_config(decoder=True) if sub_configs(config) else config
    if len(collator.vocabulary) > config.vocab_size:
        raise InputError(
            f"The tokenizer has ids up to {len(collator.vocabulary) - 1:,}, beyond the model's vocabulary of "
            f"{config.vocab_size:,}. Use the model's own tokenizer, or resize its embeddings."
        )
    positions = getattr(config, "max_position_embeddings", None)
    if positions and "roberta" in config.model_type:  # Its positions start after the pad id.
        positions -= config.pad_token_id + 1
    if positions and collator.max_length > positions > 0:  # XLNet says -1 for no limit.
        message = f"max_length is {collator.max_length}, but the model has {positions} positions. Lower it."
        if rows_fill:
            raise InputError(message)
        logger.warning(message)


def check_splitting(model: torch.nn.Module, collator: object, topology: Topology) -> None:
    length, ranks = getattr(collator, "max_length", None) or sys.maxsize, topology.context_size
    if ranks > 1 and (obstacle := obstacle_to_splitting(model, ranks, length)):
        name = class_name(bare_model(model))
        raise InputError(f"Context parallelism cannot split the rows of {name} over {ranks} devices. {obstacle}.")


@contextlib.contextmanager
def explain_forward_errors(model: torch.nn.Module) -> Iterator[None]:
    """For the rarer architectures of transformers, which may need other inputs, and may fail in any way."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        bare = bare_model(model)
        if class_name(bare) in KNOWN_MODELS or not original_class(bare).__module__.startswith("transformers.models"):
            raise
        reason = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        raise InputError(
            f"{class_name(bare)} fails on its first batch, with {reason}. "
            "Check that it trains on text alone with this recipe, and any --config_overrides or --lora_target_modules."
        ) from error


def check_savable(model: torch.nn.Module, collator: object) -> None:
    """Try to save the configs and the tokenizer. It drops the sampling settings that would prevent that."""
    bare = bare_model(model)
    generation = getattr(bare, "generation_config", None)
    if isinstance(generation, GenerationConfig):
        _drop_ignored_settings(generation)
    parts = {"config": config_of(bare), "generation config": generation, "tokenizer": tokenizer_of(collator)}
    with tempfile.TemporaryDirectory() as folder:
        for name, part in parts.items():
            try:
                if part is not None:
                    part.save_pretrained(folder)
            except (ValueError, TypeError, AttributeError) as error:
                reason = " ".join(str(error).split())
                raise InputError(f"The model's {name} cannot be saved: {reason} Correct it, then train.") from error


def _drop_ignored_settings(generation: GenerationConfig) -> None:
    """Many published models set a temperature and no `do_sample`. `generate` ignores it, but saving it is refused."""
    try:
        generation.validate(strict=True)
    except ValueError as error:
        ignored = [name for name in re.findall(r"(?m)^- `(\w+)`", str(error)) if hasattr(generation, name)]
        dropped = ", ".join(f"{name}={getattr(generation, name)}" for name in ignored)
        for name in ignored:
            setattr(generation, name, None)
        if ignored:
            logger.warning("Dropping %s from the generation config: with its other settings it has no effect.", dropped)
