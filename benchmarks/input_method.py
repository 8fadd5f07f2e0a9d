"""Type whole clauses with our input method and with libime, the engine of fcitx5.

    python -m benchmarks.input_method FOLDER --seen chat.jsonl --unseen reviews.jsonl --more wiki.jsonl

It first trains a tiny pinyin model and a tiny causal model into FOLDER, unless they are there. Every tenth document of
the --seen files is left out of that, and is typed. For libime, on Debian:

    apt-get install g++ libimepinyin-dev libfcitx5utils-dev libboost-dev libime-data libime-data-language-model
"""

import argparse
import gc
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from pypinyin import lazy_pinyin
from transformers import AutoTokenizer
from transformers.utils import logging

import hf_pretrain as hp
from hf_pretrain.ime.evaluation import Clause, clause_scores, sample_clauses, type_clause
from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.reading.records import ReadOptions

from .bench import Result, table

KS = (1, 5, 10)
LIBIME_WORDS = Path("/usr/share/libime/sc.dict")
LIBIME_FLAGS = "-I/usr/include/LibIME -I/usr/include/Fcitx5/Utils -lIMEPinyin -lIMECore -lFcitx5Utils"
SENTENCE = 20


class Libime:
    def __init__(self, folder: Path) -> None:
        self.program = folder / "libime"
        source = Path(__file__).with_name("libime.cpp")
        subprocess.run(["g++", "-O2", "-std=c++17", source, *LIBIME_FLAGS.split(), "-o", self.program], check=True)

    @staticmethod
    def is_installed() -> bool:
        return LIBIME_WORDS.exists() and Path("/usr/include/LibIME").exists() and shutil.which("g++") is not None

    def type(self, inputs: Sequence[str], sentences: int) -> tuple[list[list[str]], list[list[float]]]:
        """For each input, its candidates and the milliseconds of each key."""
        command = [self.program, LIBIME_WORDS, str(sentences)]
        output = subprocess.check_output(command, input="\n".join(inputs) + "\n", encoding="utf-8")
        lines = [line.split("\t") for line in output.splitlines()]
        return [line[1:] for line in lines], [list(map(float, line[0].split())) for line in lines]


def read(paths: Sequence[Path]) -> list[list[str]]:
    return [list(Documents(path, ReadOptions())) for path in paths]


def train(args: argparse.Namespace, texts: list[str]) -> None:
    corpus = args.folder / "train.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")

    def run(recipe: str, flags: str) -> None:
        if (args.folder / recipe / "eval_results.json").exists():
            return
        command = [sys.executable, "-m", f"hf_pretrain.recipes.{recipe}", "--train_file", corpus, *flags.split()]
        command += ["--model_size", "tiny", "--num_threads", "1", "--output_dir", args.folder / recipe]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=sys.stderr)
        print(f"{recipe} {flags}: {(time.perf_counter() - start) / 60:.1f} minutes on one core.", flush=True)

    flags = {"pinyin": f"--max_steps {args.steps}", "causal_lm": f"--max_tokens {args.steps * 2000} --vocab_size 8000"}
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, flags, flags.values()))


def clauses_of(texts: list[str], folder: Path, count: int, absent_from: str = "") -> list[Clause]:
    """Only those that pypinyin reads as we do, so that the keys do not favour our own readings."""
    dataset = hp.PinyinInputDataset([texts], AutoTokenizer.from_pretrained(folder / "pinyin"))
    agreed = [one for one in sample_clauses([dataset], 10**6) if lazy_pinyin(one.text) == one.syllables]
    agreed = [one for one in agreed if one.text not in absent_from]
    return [agreed[at] for at in np.unique(np.linspace(0, len(agreed) - 1, count).astype(int))]


def percentages(clauses: list[Clause], found: list[list[str]]) -> list[str]:
    return [f"{100 * value:.1f}" for value in clause_scores(clauses, found, KS).values()]


def accuracy(title: str, clauses: list[Clause], methods: dict[str, hp.InputMethod], libime: Libime | None) -> None:
    rows = []
    if libime:
        found, times = libime.type(["".join(clause.syllables) for clause in clauses], max(KS))
        rows.append(["libime", *percentages(clauses, found), "", "", "", "", *spread([sum(one) for one in times])])
    for name, method in methods.items():
        timed = [milliseconds(lambda: type_clause(method, clause, False, max(KS))) for clause in clauses]  # noqa: B023
        after_prefix = [type_clause(method, clause, True, max(KS)) for clause in clauses]
        scores = percentages(clauses, [found for _, found in timed]) + percentages(clauses, after_prefix)
        rows.append([name, *scores, *spread([taken for taken, _ in timed])])
    measures = [*(f"P@{k}" for k in KS), "Characters"]
    header = ["", *measures, *(f"{name} with a prefix" for name in measures), "Median ms", "95th percentile", "Most"]
    length = np.mean([len(clause.text) for clause in clauses])
    table(f"{title}: {len(clauses)} clauses of {length:.1f} characters", header, rows)


def latency(clauses: list[Clause], methods: dict[str, hp.InputMethod], libime: Libime | None) -> None:
    """Clauses are joined into sentences of 20 syllables, and the candidates are asked for after each key."""
    syllables = [syllable for clause in clauses for syllable in clause.syllables]
    sentences = ["".join(syllables[at : at + SENTENCE]) for at in range(0, len(syllables) - SENTENCE + 1, SENTENCE)]

    def type_keys(method: hp.InputMethod, keys: str) -> list[float]:
        session = method.session()
        return [milliseconds(lambda: (session.press(key), session.candidates))[0] for key in keys]  # noqa: B023

    times = {"libime": libime.type(sentences, 3)[1]} if libime else {}
    for name, method in methods.items():
        type_keys(method, "nihao,abc")  # Loads the compiled code.
        times[name] = [type_keys(method, keys) for keys in sentences]
    rows = (
        [
            name,
            *spread([one for keys in taken for one in keys]),
            spread([one for keys in taken for one in keys[-6:]])[1],
        ]
        for name, taken in times.items()
    )
    header = ["", "Median ms", "95th percentile", "Most", "95th percentile of the last 6 keys"]
    table(f"Each key of {len(sentences)} sentences of {SENTENCE} syllables", header, rows)


def milliseconds(work: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = work()
    return 1e3 * (time.perf_counter() - start), result


def spread(times: list[float]) -> list[str]:
    return [f"{value:.1f}" for value in np.percentile(times, [50, 95, 100])]


def typing_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seen", type=Path, nargs="+", required=True)
    parser.add_argument("--unseen", type=Path, required=True)
    parser.add_argument("--more", type=Path, nargs="*", default=[], help="More text to train on.")
    parser.add_argument("--steps", type=int, default=1500)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = typing_parser(__doc__)
    parser.add_argument("--clauses", type=int, default=400)
    parser.add_argument("--bert", default="google-bert/bert-base-chinese", help="Give '' to leave it out.")
    args = parser.parse_args(argv)
    args.folder.mkdir(parents=True, exist_ok=True)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)

    seen = read(args.seen)
    texts = [text for corpus in seen for number, text in enumerate(corpus) if number % 10]
    texts += [text for corpus in read(args.more) for text in corpus]
    train(args, texts)
    libime = Libime(args.folder) if Libime.is_installed() else None
    if libime is None:
        print("libime is not installed, so its rows are skipped.")

    def load(**options: object) -> hp.InputMethod:
        return hp.InputMethod.from_pretrained(args.folder / "pinyin", **options)

    small = {
        "The dictionary alone": load(ngrams=hp.PinyinNgramModel()),
        "+ n-grams": load(),
        "+ the tiny pinyin model": load(),
        "+ the tiny causal model instead": load(rescorer=args.folder / "causal_lm"),
    }
    small["The dictionary alone"].decoder.scorer = small["+ n-grams"].decoder.scorer = None
    training_text, held_out = "\n".join(texts), [text for corpus in seen for text in corpus[::10]]
    unseen = clauses_of(read([args.unseen])[0], args.folder, args.clauses)
    test_sets = {
        "Held-out documents": clauses_of(held_out, args.folder, args.clauses),
        "Their new clauses": clauses_of(held_out, args.folder, args.clauses, absent_from=training_text),
        "Unseen corpus": unseen,
    }
    gc.freeze()  # Or a full collection, which walks all of torch and transformers, now and then delays a key.
    latency(unseen, dict(list(small.items())[1:]), libime)
    for title, clauses in test_sets.items():
        share = np.mean([clause.text in training_text for clause in clauses])
        accuracy(f"{title}, of which {share:.0%} occur in the training text", clauses, small, libime)
    if args.bert:
        berts = {"The dictionary and BERT": hp.InputMethod.from_pretrained(args.bert)}
        accuracy("Unseen corpus", unseen[::2], berts | {"N-grams and BERT": load(rescorer=args.bert)}, libime)


if __name__ == "__main__":
    main()
