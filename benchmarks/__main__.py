"""python -m benchmarks TEXT [NAME ...]"""

import argparse
import importlib
import logging
import os
import tempfile
from pathlib import Path

NAMES = ("collators", "corpora", "scaling", "resume", "saves", "callbacks", "pinyin", "step", "startup")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run the benchmarks on a text file, on one core or on a GPU.")
    parser.add_argument("text", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Of {', '.join(NAMES)}. By default all.")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-chinese")
    args = parser.parse_args()
    if unknown := set(args.names) - {*NAMES, "streaming"}:  # That one needs a network of its own.
        parser.error(f"There is no benchmark {unknown.pop()}.")
    logging.getLogger("hf_pretrain").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", TQDM_DISABLE="1", HF_PRETRAIN_CACHE=scratch)
        from hf_pretrain import InputError

        from .bench import Bench

        bench = Bench(args.text, args.tokenizer, Path(scratch))
        for name in args.names or NAMES:
            try:
                importlib.import_module(f"benchmarks.{name}").run(bench)
            except InputError as error:
                print(f"\n{name} does not suit this text or tokenizer: {error}")
