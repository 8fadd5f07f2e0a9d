"""What the pinyin model adds to the n-grams when words are typed by their first letters alone.

    python -m benchmarks.abbreviations FOLDER --seen chat.jsonl --unseen reviews.jsonl --more wiki.jsonl

It trains a tiny pinyin model for each seed into FOLDER. Every tenth document of the --seen files is left out of that.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

import hf_pretrain as hp
from hf_pretrain.ime.evaluation import sample_runs

from .bench import fastest_precision, mean_and_error, table
from .input_method import read, typing_parser

KS = (1, 5)


def trained(folder: Path, steps: int, seed: int) -> Path:
    if not (folder / str(seed) / "eval_results.json").exists():
        flags = f"--model_size tiny --num_threads 1 --max_steps {steps} --seed {seed} --eval_runs 3 --eval_strategy no"
        flags += f" {fastest_precision()}"
        command = [sys.executable, "-m", "hf_pretrain.recipes.pinyin", "--train_file", folder / "train.jsonl"]
        subprocess.run([*command, *flags.split(), "--output_dir", folder / str(seed)], check=True, stdout=sys.stderr)
    return folder / str(seed)


def hits(model: Path, texts: list[str], count: int, rescores: bool) -> np.ndarray:
    """For each run of words and each k: 100 if it is among the first k candidates. It has the text on both sides."""
    method, found = hp.InputMethod.from_pretrained(model), []
    method.decoder.scorer = method.decoder.scorer if rescores else None
    for run in sample_runs([hp.PinyinInputDataset([texts], AutoTokenizer.from_pretrained(model))], count):
        keys = "".join(syllable[0] for syllable in run.syllables)
        offered = [text for text, _ in method.candidates(keys, run.prefix, run.suffix, max(KS))]
        found.append([100 * (run.text in offered[:k]) for k in KS])
    return np.array(found)


def main(argv: Sequence[str] | None = None) -> None:
    parser = typing_parser(__doc__)
    parser.add_argument("--runs", type=int, default=1500, help="How many runs of 1 to 3 words to type.")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    args.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    seen = read(args.seen)
    texts = [text for corpus in seen for number, text in enumerate(corpus) if number % 10]
    texts += [text for corpus in read(args.more) for text in corpus]
    (args.folder / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    models = [trained(args.folder, args.steps, seed) for seed in range(args.seeds)]
    tests = {"Held out": [text for corpus in seen for text in corpus[::10]], "Unseen": read([args.unseen])[0]}
    rows = []
    for name, test in tests.items():
        alone = hits(models[0], test, args.runs, rescores=False)  # The n-grams have no seed.
        both = np.stack([hits(model, test, args.runs, rescores=True) for model in models])
        for column, k in enumerate(KS):
            gain = (both - alone)[..., column]
            figures = alone[:, column], both[..., column].mean(0), gain.mean(0), gain.mean(1)
            rows.append([name, f"P@{k}", *(mean_and_error(values.tolist(), 1) for values in figures)])
    header = ["Text", "", "N-grams", "With the model", "Gain, with the error over runs", "Over seeds"]
    table(f"{args.runs} runs of words, typed by their first letters", header, rows)


if __name__ == "__main__":
    main()
