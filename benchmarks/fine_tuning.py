"""Does BART pre-training help a real task? Restore the punctuation of Chinese text, with and without it.

    python -m benchmarks.fine_tuning FOLDER --task stories.jsonl --more wiki.jsonl abstracts.jsonl

Of every ten documents of --task, one is for the test, one for choosing learning rates, and one is the labelled text.
Pre-training reads the other seven, the labelled one, and --more. FOLDER keeps each run, so the command can be repeated.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from hf_pretrain.recipes.bart import BartArguments, bart_config
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import hf_pretrain as hp
from hf_pretrain.data.sampling.sample import Rows
from hf_pretrain.text.tokenization.tokenizers import train_tokenizer

from .bench import fastest_precision, mean_and_error, table
from .input_method import read

MARKS = "，。！？；：、"
ROW = 64
RATE_FACTORS = (1, 1 / 4, 1 / 16)


class Arm(NamedTuple):
    """A way to the fine-tuned model. Its lengths are in rows."""

    init: str
    pretraining: int
    fine_tuning: int
    text: str = "labelled"


class WithoutMarks(hp.DenoisingCollator):
    def corrupt(self, rows: Rows) -> tuple[list[np.ndarray], list[np.ndarray]]:
        targets, marks = [tokens for tokens, _, _ in rows], mark_ids(self.tokenizer)
        return [tokens[~np.isin(tokens, marks)] for tokens in targets], targets


def mark_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return [index for token, index in tokenizer.get_vocab().items() if token in set(MARKS)]


def train(folder: Path, name: str, flags: str, start: Path | None = None, pretrains: bool = False) -> Path:
    """Every run has the recipe's default optimizer and schedule. It begins with the weights in `start`, if given."""
    if not (folder / name / "eval_results.json").exists():
        common = f"--model_size tiny --tokenizer_name {folder}/tokenizer --num_threads 1 --output_dir {folder / name}"
        common += " --eval_strategy no --save_strategy no --num_previews 0 --logging_steps 500"
        common += f" --max_eval_samples {512 if pretrains else 16} {fastest_precision()}"
        with contextlib.redirect_stdout(sys.stderr), hp.Recipe(BartArguments, f"{common} {flags}".split()) as recipe:
            kind = hp.DataCollatorForBartDenoising if pretrains else WithoutMarks
            collator = kind(recipe.load_tokenizer(), **recipe.collator_options)
            model = recipe.load_model(AutoModelForSeq2SeqLM, collator, lambda: bart_config(recipe.args))
            if start:
                model.load_state_dict(AutoModelForSeq2SeqLM.from_pretrained(start).state_dict())
            recipe.train(model, collator, *recipe.load_windows(collator, "sentences"))
    return folder / name


def pretrained(folder: Path, arm: Arm, seed: int) -> Path:
    flags = f"--train_file {folder}/all.jsonl --validation_file {folder}/test.jsonl --validation_share 0"
    flags += f" --max_steps {arm.pretraining // 16} --global_batch_size 16 --init {arm.init} --seed {seed}"
    return train(folder, f"pretrained-{arm.init}-{arm.pretraining}-{seed}", flags, pretrains=True)


def fine_tuned(folder: Path, arm: Arm, seed: int, factor: float) -> Path:
    """`factor` scales the learning rate of 8e-3, which the rules give to a short run."""
    start = pretrained(folder, arm, seed) if arm.pretraining else None
    flags = f"--train_file {folder}/{arm.text}.jsonl --validation_file {folder}/dev.jsonl --validation_share 0"
    flags += f" --max_steps {arm.fine_tuning // 16} --global_batch_size 16 --seed {seed}"
    flags += f" --learning_rate {8e-3 * factor} --init {'normal' if start else arm.init}"  # That sets no output bias.
    return train(folder, "-".join(map(str, [*arm, seed, factor])), flags, start)


@torch.no_grad()
def restored_marks(model: PreTrainedModel, batch: dict[str, torch.Tensor], marks: torch.Tensor) -> Iterator[set]:
    """Greedy decoding that may only copy the next token, or add one mark before it. So copying errors do not count.

    For each row, it gives the pairs of a mark and the number of tokens before it.
    """
    source, rows = batch["input_ids"], torch.arange(len(batch["input_ids"]))
    inputs = {"attention_mask": batch["attention_mask"]}
    inputs["encoder_outputs"] = model.get_encoder()(source, **inputs)
    last, at, cache = batch["decoder_input_ids"][:, 0], torch.zeros_like(rows), None
    lengths, found = batch["attention_mask"].sum(1), [set() for _ in rows]
    while (at < lengths).any():
        outputs = model(decoder_input_ids=last[:, None], past_key_values=cache, use_cache=True, **inputs)
        logits, cache, copied = outputs.logits[:, -1], outputs.past_key_values, source[rows, at.minimum(lengths - 1)]
        best, mark = logits[:, marks].max(1)
        adds = (best > logits[rows, copied]) & ~torch.isin(last, marks) & (at < lengths)
        for row in rows[adds].tolist():
            found[row].add((int(marks[mark[row]]), int(at[row])))
        last, at = torch.where(adds, marks[mark], copied), at + ~adds
    yield from found


def f1(model_folder: Path, text: Path) -> float:
    """In percent. A mark is right if both its kind and its place are."""
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(model_folder), AutoTokenizer.from_pretrained(model_folder)
    collator, marks = WithoutMarks(tokenizer, ROW), torch.tensor(mark_ids(tokenizer))
    windows = hp.MemmapDataset(hp.prepare(text, text.with_suffix(""), tokenizer), ROW, split="sentences")
    right = total = 0
    for first in range(0, len(windows), 128):
        batch = collator(windows.__getitems__(range(first, min(first + 128, len(windows)))))
        for labels, found in zip(batch["labels"], restored_marks(model, batch, marks), strict=True):
            places = torch.isin(labels, marks).nonzero()[:, 0].tolist()
            wanted = {(int(labels[place]), place - number) for number, place in enumerate(places)}
            right, total = right + len(wanted & found), total + len(wanted) + len(found)
    return 200 * right / total


def write_texts(args: argparse.Namespace) -> None:
    (task,), more = read([args.task]), [text for corpus in read(args.more) for text in corpus]
    parts = {"test": task[::10], "dev": task[1::10], "labelled": task[2::10]}
    parts["all"] = [text for number, text in enumerate(task) if number % 10 > 1] + more
    for name, texts in parts.items():
        (args.folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    if not (args.folder / "tokenizer").exists():
        train_tokenizer(parts["all"], 4000, kind="wordpiece").save_pretrained(args.folder / "tokenizer")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--task", type=Path, required=True)
    parser.add_argument("--more", type=Path, nargs="*", default=[])
    parser.add_argument("--rows", type=int, nargs=2, default=[24_000, 3_200], help="Of pre-training, and fine-tuning.")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    folder, (long, short), seeds = args.folder, args.rows, range(args.seeds)
    folder.mkdir(parents=True, exist_ok=True)
    write_texts(args)

    arms = {
        "Pre-trained, our init": Arm("shaped", long, short),
        "Pre-trained, plain init": Arm("normal", long, short),
        "From nothing, our init": Arm("shaped", 0, short),
        "From nothing, plain init": Arm("normal", 0, short),
        "From nothing, our init, equal compute": Arm("shaped", 0, long + short),
        "From nothing, plain init, equal compute": Arm("normal", 0, long + short),
        "All the text labelled, our init": Arm("shaped", 0, long + short, "all"),
        "All the text labelled, plain init": Arm("normal", 0, long + short, "all"),
    }
    rows = []
    for name, arm in arms.items():
        # A search would give the long runs more compute than the others. They get the rule's rate.
        factors = RATE_FACTORS if arm.fine_tuning == short else [min(400 * 16 / arm.fine_tuning, 1) ** 0.2]
        factor = max(factors, key=lambda one: f1(fine_tuned(folder, arm, 0, one), folder / "dev.jsonl"))
        scores = [f1(fine_tuned(folder, arm, seed, factor), folder / "test.jsonl") for seed in seeds]
        rows.append([name, arm.pretraining, arm.fine_tuning, f"{8e-3 * factor:.1e}", mean_and_error(scores, 1)])
        print(rows[-1], scores, flush=True)
    table("Restoring punctuation", ["", "Rows of pre-training", "Rows of the task", "Rate", "F1 (%)"], rows)

    keys, rows = {"loss": 1, "masked_loss": 1, "accuracy": 100, "masked_accuracy": 100}, []
    for length in (short, long):
        for init in ("shaped", "normal"):
            runs = (pretrained(folder, Arm(init, length, 0), seed) for seed in seeds)
            results = [json.loads((run / "eval_results.json").read_text()) for run in runs]
            means = (mean_and_error([scale * one[f"eval_{key}"] for one in results], 2) for key, scale in keys.items())
            rows.append([length, init, *means])
    table("Pre-training, on the test text", ["Rows", "Init", *keys], rows)


if __name__ == "__main__":
    main()
