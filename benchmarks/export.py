"""The peak memory of `hf-pretrain export`, in copies of the model: python -m benchmarks.export"""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import peft
import torch
import transformers as tf

from hf_pretrain.cli import export as _  # noqa: F401  Imported now, so that it does not count.
from hf_pretrain.cli import main as command
from hf_pretrain.runner.sources import python_documentation
from hf_pretrain.text.tokenization.tokenizers import train_tokenizer

from .bench import in_new_process, table

CONFIG = tf.LlamaConfig(hidden_size=1024, intermediate_size=2816, num_hidden_layers=22, num_attention_heads=16)


def resident_bytes(field: str) -> int:
    """Mapped files count too."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def stock_mean(folders: Sequence[str], output: str) -> None:
    """The usual script: load each model, and add them up."""
    first, *others = (tf.AutoModelForCausalLM.from_pretrained(folder) for folder in folders)
    for own, *rest in zip(first.parameters(), *(model.parameters() for model in others), strict=True):
        own.data = (own.data + sum(one.data for one in rest)) / len(folders)
    first.save_pretrained(output)


def peak_bytes(sources: Sequence[str], flags: str | None) -> int:
    before = resident_bytes("VmRSS")
    with tempfile.TemporaryDirectory() as output:
        if flags is None:
            stock_mean(sources, output)
        else:
            command(["export", *sources, "--output", output, *flags.split()])
    return resident_bytes("VmHWM") - before


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        *folders, adapter = (f"{root}/{name}" for name in ("a", "b", "c", "adapter"))
        tokenizer, model = train_tokenizer(list(python_documentation()), 1000, causal=True), tf.LlamaForCausalLM(CONFIG)
        for folder in folders:
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        size, model.name_or_path = model.get_memory_footprint(), folders[0]
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).save_pretrained(adapter)
        cases = {
            "One model": (folders[:1], ""),
            "The mean of three": (folders, ""),
            "The mean of three, by from_pretrained": (folders, None),
            "The mean of three, in bf16": (folders, "--dtype bfloat16"),
            "An adapter": ([adapter], ""),
            "GGUF": (folders[:1], "--format gguf"),
            "An adapter as GGUF": ([adapter], "--format gguf"),
        }
        rows = [[name, f"{in_new_process(peak_bytes, *case) / size:.2f}"] for name, case in cases.items()]
    table(f"A Llama of {size / 1e9:.2f} GB in fp32: torch {torch.__version__}", ["Export", "Copies"], rows)


if __name__ == "__main__":
    main()
