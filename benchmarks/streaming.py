"""Streamed runs: the time to step 1 against the corpus's size, their speed, and their shuffle.

Each measurement has a process of its own and an empty cache. S3 is SeaweedFS, so run this with `make bench-streaming`.
"""

import contextlib
import importlib
import itertools
import multiprocessing
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

import hf_pretrain as hp
from tests.streaming import s3

from .bench import Bench, in_new_process, table

Result = TypeVar("Result")
RECIPE, ROUNDS = "hf_pretrain.recipes.causal_lm", 3
FILE_BYTES, FILES = 50 * 10**6, (4, 40)
PIECES, ROW_GROUP = 50, 1000  # Of a document, and its documents.
SHARDS, BATCH, BATCHES = 3000, 512, 200
STREAMED_TOKENS = 60 * 10**6


def write_corpora(bench: Bench, root: Path) -> None:
    """`text-N/` and `tokens-N/`, of N times `FILE_BYTES`. Each text begins with its place, in thousandths.

    Copies of the text would be held out together, so a document is made of random pieces of it.
    """
    pieces = pa.array(re.findall(r"(?:\s*(?:[A-Za-z]+|\S)){6}", " ".join(bench.texts)))
    random, count = np.random.default_rng(0), round(FILE_BYTES / PIECES / (pieces.nbytes / len(pieces) - 4))
    ids = np.concatenate(list(bench.corpus)).astype("<u2")
    ids = ids[: len(ids) // 5 * 5].reshape(-1, 5)
    for kind, files in itertools.product(["text", "tokens"], FILES):
        (folder := root / f"{kind}-{files}").mkdir(parents=True)
        for number in range(files):
            if kind == "tokens":
                with (folder / "tokens.bin").open("ab") as file:
                    file.write(ids[random.integers(len(ids), size=FILE_BYTES // ids[0].nbytes)].data)
                continue
            chosen = pieces.take(random.integers(len(pieces), size=count * PIECES))
            texts = pyarrow.compute.binary_join(pa.ListArray.from_arrays(np.arange(count + 1) * PIECES, chosen), "")
            places = pa.array((number * count + np.arange(count)) * 1000 // (files * count)).cast(pa.string())
            texts = pyarrow.compute.binary_join_element_wise(places, texts, " : ")
            pyarrow.parquet.write_table(pa.table({"text": texts}), folder / f"{number:02}.parquet", ROW_GROUP)


def command(corpus: str, flags: str, tokenizer: str, folder: Path) -> list[str]:
    """It also empties the cache, and hides this process's output."""
    shutil.rmtree(folder / "cache", ignore_errors=True)
    os.environ["HF_PRETRAIN_CACHE"] = str(folder / "cache")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    words = f"--output_dir {folder}/run --train_file {corpus} --tokenizer_name {tokenizer} --max_length 512 {flags}"
    return (f"{words} --global_batch_size 2 --num_previews 0" + " --dtype uint16" * ("tokens-" in corpus)).split()


def seconds_to_a_step(corpus: str, flags: str, tokenizer: str, folder: Path) -> float:
    """Until the causal recipe has taken one step and saved it. Called again, it resumes."""
    sys.argv[1:] = command(corpus, f"--model_size tiny --max_steps 99 --max_runtime 0.01 {flags}", tokenizer, folder)
    start, steps = time.perf_counter(), len(list(folder.glob("run/checkpoint-*")))
    with contextlib.suppress(SystemExit):
        importlib.import_module(RECIPE).main()
    assert (folder / f"run/checkpoint-{steps + 1}").exists()
    print(f"{corpus} {flags}: step {steps + 1} after {time.perf_counter() - start:.1f} s", file=sys.stderr)
    return time.perf_counter() - start


def tokens_per_second(corpus: str, flags: str, tokenizer: str, folder: Path) -> float:
    """On one core, from the flags on, so that nothing is made ahead of the clock."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    start, tokens = time.perf_counter(), 0
    with hp.Recipe(hp.RecipeArguments, command(corpus, flags, tokenizer, folder)) as recipe:
        collator = hp.DataCollatorForCausalLM(recipe.load_tokenizer(), 512)
        stream = recipe.load_windows(collator, "tokens")[0]
        for first in range(0, min(STREAMED_TOKENS // 512, len(stream) - BATCH), BATCH):
            tokens += collator(stream.__getitems__(range(first, first + BATCH)))["input_ids"].numel()
        return tokens / (time.perf_counter() - start)


def places_in_order(corpus: str, tokenizer: str, folder: Path) -> list[int]:
    with hp.Recipe(hp.RecipeArguments, command(corpus, "--streaming", tokenizer, folder)) as recipe:
        collator = hp.DataCollatorForWholeWordMLM(recipe.load_tokenizer(), 512)
        rows = recipe.load_windows(collator, "sentences")[0].__getitems__(range(2 * BATCH * BATCHES))
        starts = (re.match(r"(\d+) ?:", collator.tokenizer.decode(row["input_ids"][:6])) for row in rows)
        return [int(start[1]) for start in starts if start and int(start[1]) < 1000]


def rows_per_second(path: Path, tokenizer: Any, start: int | None) -> float:
    windows = hp.MemmapDataset(path, 512, dtype="uint16", tokenizer=tokenizer, start_token_id=start)
    stream, collator = hp.SampleStream(windows), hp.DataCollatorForCausalLM(tokenizer, 512)
    marks = []
    for first in range(0, 64 * 1000, 64):
        collator(stream.__getitems__(range(first, first + 64)))
        marks.append(time.perf_counter())
    return 64 * (len(marks) - 1) / (marks[-1] - marks[0])


def distance(places: np.ndarray, sources: int) -> float:
    """The share of a batch's rows that would have to be from another source for each to have its share."""
    batches = places[: BATCH * BATCHES].reshape(BATCHES, BATCH) * sources // 1000
    return float(np.mean([abs(np.bincount(one, minlength=sources) / BATCH - 1 / sources).sum() / 2 for one in batches]))


def run(bench: Bench) -> None:
    if not s3.is_offline() or not s3.is_installed():
        raise hp.InputError("it starts an S3 server in a network of its own. Run make bench-streaming.")
    os.environ.update(s3.VARIABLES)
    multiprocessing.set_forkserver_preload([__name__, RECIPE, "transformers.trainer"])
    write_corpora(bench, root := bench.scratch / "corpora-on-disk")
    (bench.scratch / "s3").mkdir()
    server, runs = s3.Server(bench.scratch / "s3"), itertools.count()

    def measure(function: Callable[..., Result], *arguments: object, times: int = 1) -> list[Result]:
        more = bench.tokenizer_name, bench.scratch / f"run-{next(runs)}"
        results = [in_new_process(function, *arguments, *more, start="forkserver") for _ in range(times)]
        shutil.rmtree(more[1])
        return results

    try:
        server.fs.put(f"{root}/", "data/", recursive=True)
        measure(seconds_to_a_step, f"{root}/text-{FILES[0]}", "--streaming")  # It compiles the kernels.
        _time_to_a_step(root, measure)
        _speed(root, measure)
    finally:
        server.stop()
    _shards(bench, root)
    _shuffle(root, measure)


def _time_to_a_step(root: Path, measure: Callable[..., list[float]]) -> None:
    def row(name: str, corpus: str, flags: str, rounds: int, sizes: Sequence[int] = FILES) -> list[str]:
        turns = [[measure(seconds_to_a_step, f"{corpus}-{n}", flags, times=2) for n in sizes] for _ in range(rounds)]
        cells = [name]
        for small, *large in np.median(turns, axis=0).T:
            cells += [f"{small:.1f}", *([f"{large[0]:.1f}", f"{large[0] / small:.2f}"] if large else ["Not run", ""])]
        return cells

    kinds, places = {"Parquet": "text", "Token file": "tokens"}, {"disk": str(root), "S3": "s3://data"}
    rows = [row(f"{a}, {b}", f"{places[b]}/{kinds[a]}", "--streaming", ROUNDS) for a in kinds for b in places]
    for kind, sizes in {"Parquet": FILES[:1], "Token file": FILES}.items():  # The larger text would take too long.
        rows.append(row(f"{kind}, disk, `--streaming false`", f"{root}/{kinds[kind]}", "--streaming false", 1, sizes))
    small, large = (f"{files * FILE_BYTES / 1e9:g} GB" for files in FILES)
    header = ["", f"Start, {small}", large, "Ratio", f"Resume, {small}", large, "Ratio"]
    table("Seconds to the first step, without the imports", header, rows)


def _speed(root: Path, measure: Callable[..., list[float]]) -> None:
    jobs = {
        "Prepared first": (f"{root}/text-{FILES[0]}", "--streaming false"),
        "Streamed from disk": (f"{root}/text-{FILES[1]}", "--streaming"),
        "Streamed from S3": (f"s3://data/text-{FILES[1]}", "--streaming"),
    }
    speeds = {name: measure(tokens_per_second, *job)[0] for name, job in jobs.items()}
    rows = ([name, f"{speed / 1e6:.2f}", f"{speed / speeds['Prepared first']:.2f}"] for name, speed in speeds.items())
    table("From Parquet text to batches, on one core", ["", "Million tokens a second", "Ratio"], rows)


def _shards(bench: Bench, root: Path) -> None:
    (folder := bench.scratch / "shards").mkdir()
    whole = root / f"tokens-{FILES[0]}"
    for number, part in enumerate(np.array_split(np.fromfile(whole / "tokens.bin", "<u2"), SHARDS)):
        part.tofile(folder / f"{number:04}.bin")
    rows = []
    for name, start in {"Plain": None, "With start tokens": bench.tokenizer.all_special_ids[-1]}.items():
        turns = [[rows_per_second(path, bench.tokenizer, start) for path in (whole, folder)] for _ in range(ROUNDS)]
        one, many = np.median(turns, axis=0)
        rows.append([name, f"{one:,.0f}", f"{many:,.0f}", f"{many / one:.2f}"])
    table("Rows of 512 a second, fully shuffled", ["", "One file", f"{SHARDS:,} shards", "Ratio"], rows)


def _shuffle(root: Path, measure: Callable[..., list[list[int]]]) -> None:
    import datasets

    corpus = root / f"text-{FILES[1]}"
    peer = datasets.load_dataset(str(corpus), split="train", streaming=True).shuffle(seed=0, buffer_size=10_000)
    orders = {
        "A full shuffle": np.random.default_rng(0).integers(1000, size=BATCH * BATCHES),
        "`--streaming`": np.array(measure(places_in_order, str(corpus))[0]),
        "`datasets`, a buffer of 10,000": np.array([int(row["text"].split()[0]) for row in peer.take(BATCH * BATCHES)]),
    }
    counts = 2, 10, 50, 500
    rows = ([name, *(f"{distance(order, count):.1%}" for count in counts)] for name, order in orders.items())
    table("A batch's distance from the corpus's mixture", ["Sorted into sources", *map(str, counts)], rows)
