"""What poisoned batches do to a run's held-out loss, with and without `--skip_spikes`.

python -m benchmarks.spikes TEXT [--seeds 2] [the recipe's flags]
"""

import argparse
import contextlib
import io
import random
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from hf_pretrain.recipes import causal_lm

from hf_pretrain.interfaces import Batch
from hf_pretrain.metrics.history import read_history
from hf_pretrain.training.run import TrainingRun

from .bench import table

STEPS, BURSTS, BURST_STEPS = 400, 2, 15
POISONS = "none", "random tokens", "one token repeated"


def train(words: list[str], poison: str, seed: int) -> tuple[float, int]:
    """The held-out loss, and the skipped steps. Each burst lies at a random place in its part of the run."""
    chance, part = random.Random(seed), STEPS // BURSTS
    starts = [number * part + chance.randrange(part // 4, part - BURST_STEPS) for number in range(BURSTS)]
    poisoned = {start + at: start for start in starts for at in range(BURST_STEPS)}
    count_labels = TrainingRun.count_labels

    def spoil(run: TrainingRun, batches: list[Batch]) -> torch.Tensor:
        for batch in batches if run.step in poisoned and poison != "none" else ():
            shape = batch["labels"].shape if poison == "random tokens" else (1, 1)
            generator = torch.Generator().manual_seed(run.step if poison == "random tokens" else poisoned[run.step])
            tokens = torch.randint(10, run.model.config.vocab_size, shape, generator=generator)
            batch["input_ids"] = tokens.expand_as(batch["labels"]).clone()
            batch["labels"] = torch.where(batch["labels"] < 0, batch["labels"], tokens)
        return count_labels(run, batches)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        flags = f"--model_size tiny --max_length 64 --global_batch_size 16 --max_steps {STEPS} --seed {seed} "
        flags += f"--output_dir {folder} --save_strategy no --eval_strategy no --num_previews 0"
        argv = ["causal_lm", *flags.split(), *words]
        with mock.patch.object(sys, "argv", argv), mock.patch.object(TrainingRun, "count_labels", spoil):
            causal_lm.main()
        last = {name: value for line in read_history(Path(folder)) for name, value in line.items()}
    return last["eval_loss"], last.get("skipped_steps", 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--seeds", type=int, default=2)
    args, others = parser.parse_known_args()
    rows = []
    for poison in POISONS:
        row: list[object] = [poison]
        for skips in ("false", "true"):
            words = ["--train_file", args.text, "--skip_spikes", skips, *others]
            losses, skipped = zip(*(train(words, poison, seed) for seed in range(args.seeds)), strict=True)
            row.append(f"{statistics.fmean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})")
        rows.append([*row, ", ".join(map(str, skipped))])
    title = f"Held-out loss after {STEPS} steps, of which {BURSTS * BURST_STEPS} are poisoned"
    table(title, ["Poison", "Without", "With --skip_spikes", "Skipped steps"], rows)
