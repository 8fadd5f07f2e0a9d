"""The memory of LoRA on a 7B Llama, with the settings that the dry run advises for a 24 GB card: make lora-memory"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers as tf

from hf_pretrain.modeling.sharding import build_model
from hf_pretrain.runner import model
from hf_pretrain.runner.sources import python_documentation
from hf_pretrain.text.tokenization.tokenizers import train_tokenizer
from tests.mock_gpu import costs, driver

from .bench import in_new_process, table
from .workloads import Workload, run_steps

SETUPS = {"LoRA": "--use_peft", "QLoRA": "--use_peft --load_in_4bit"}


class Memory(NamedTuple):
    flags: str
    planned_bytes: float
    reserved_bytes: int


def publish_zeros(folder: Path, config: tf.LlamaConfig) -> None:
    """A model in bf16, in a file that is all holes and takes no disk."""
    with torch.device("meta"):
        tensors = tf.LlamaForCausalLM(config).state_dict()
    header, end = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end := end + 2 * tensor.numel()]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    config.save_pretrained(folder)
    train_tokenizer(list(python_documentation()), 1000, causal=True).save_pretrained(folder)


def advised(flags: str, gpus: str = "1xRTX 4090") -> str:
    """The batch that the dry run plans, or what it advises if that does not fit."""
    words = ["-m", "hf_pretrain.recipes.causal_lm", *shlex.split(flags), "--dry_run", "--plan_gpus", gpus]
    log = subprocess.check_output([sys.executable, *words], text=True)
    if advice := re.search(r"That does not fit. Use (.*), which takes", log):
        return advice[1].replace(", and", "")
    batch = re.search(r"Batch: (\d+) rows \((\d+) x", log)
    assert batch and "does not fit" not in log, log
    return f"--global_batch_size {batch[1]} --per_device_train_batch_size {batch[2]}"


def reserved(flags: str) -> tuple[float, int]:
    rows = re.search(r"--global_batch_size (\d+)", flags)
    workload = Workload("causal_lm", f"{flags} --config_overrides= --dropout 0", int(rows[1]) if rows else 8)
    with costs.without_values(), mock.patch.object(model, "build_model", build_model):
        steps = run_steps(workload, "ours", range(1, 2), costs.Roofline())
    return steps.planned_bytes, torch.cuda.max_memory_reserved()


def measure(flags: str, batch: str | None = None, layers: int = 32) -> Memory:
    """Llama 2 7B's shape, and rows of 2,048 tokens. The run includes what it does before step 1."""
    with tempfile.TemporaryDirectory() as folder:
        publish_zeros(Path(folder), tf.LlamaConfig(num_hidden_layers=layers, max_position_embeddings=4096))
        flags = f"--model_name_or_path {folder} --max_length 2048 --max_steps 1000 --max_eval_samples 2 {flags}"
        batch = batch or advised(flags)
        return Memory(batch, *in_new_process(reserved, f"{flags} {batch}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not driver.is_loaded():
        parser.error("This needs the mock driver. Run it with make lora-memory.")
    found = {name: measure(flags) for name, flags in SETUPS.items()}
    rows = [[name, one.flags, *(f"{size / 1e9:.1f}" for size in one[1:])] for name, one in found.items()]
    table(
        f"Estimates from a mock driver: torch {torch.__version__}", ["", "Advised", "Planned GB", "Reserved GB"], rows
    )


if __name__ == "__main__":
    main()
