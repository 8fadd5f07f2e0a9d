"""No result depends on how a text is stored: its format, its compression, its order or the sizes of its files."""

import gzip
import itertools
import json
import lzma
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_pretrain as hp
from hf_pretrain.data.streaming.text import TextSource
from hf_pretrain.runner.corpus_size import estimate_tokens
from hf_pretrain.text.lots import sample_passages
from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.tokenization.vocabulary import Vocabulary

from ..crawl import make_crawl
from ..parts import ENGLISH, distinct_documents, make_tokenizer, write_jsonl
from ..text.reading.test_documents import zstd

TOKENIZER = make_tokenizer("wordpiece")
WORDS = " ".join(ENGLISH).split()
PACKERS = {"jsonl": bytes, "jsonl.gz": lambda data: gzip.compress(data, 1), "jsonl.zst": zstd}
PACKERS["jsonl.xz"] = lambda data: lzma.compress(data, preset=0)

layouts = st.fixed_dictionaries(
    {
        "order": st.sampled_from(["as it is", "reversed", "shuffled"]),
        "sizes": st.lists(st.sampled_from([1, 3, 100]), min_size=1, max_size=12),
        "suffixes": st.lists(st.sampled_from([*PACKERS, "parquet"]), min_size=1, max_size=2),
    }
)


def english(count):
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS, k=generator.randint(20, 100))) for _ in range(count)]


def store(folder, texts, order, sizes, suffixes):
    texts = {"as it is": texts, "reversed": texts[::-1], "shuffled": random.Random(0).sample(texts, len(texts))}[order]
    edges = [len(texts) * size // sum(sizes) for size in itertools.accumulate(sizes, initial=0)]
    (folder := folder / "texts").mkdir()
    for number, ((start, stop), suffix) in enumerate(zip(itertools.pairwise(edges), itertools.cycle(suffixes))):
        path = folder / f"{number:02}.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.table({"text": pa.array(texts[start:stop], pa.string())}), path)
        else:
            lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts[start:stop])
            path.write_bytes(PACKERS[suffix](lines.encode()))
    return folder


def outcome(folder, texts, validation, streaming):
    """The tokenizer that a run trains, the text that it holds out, and the overlap that it reports."""
    words = f"--train_file {texts} --validation_file {validation} --output_dir {folder}/run --streaming {streaming}"
    with hp.Recipe(hp.RecipeArguments, f"{words} --max_length 48 --vocab_size 300".split()) as recipe:
        tokenizer = recipe.load_tokenizer()
        train, held_out = recipe.load_windows(hp.DataCollatorForCausalLM(tokenizer, 48), "tokens")
        rows = {name: [row["input_ids"].tolist() for row in part.datasets[0]] for name, part in held_out.parts.items()}
        return tokenizer.get_vocab(), rows, train.datasets[0].num_tokens, recipe._data.record["overlap"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A crawl in two languages with a validation file that overlaps it, and the outcome for one plain file."""
    folder = tmp_path_factory.mktemp("plain")
    texts = make_crawl(distinct_documents(150))[0] + english(150)
    validation = write_jsonl(folder / "v.jsonl", texts[:10] + distinct_documents(10, 1))
    wanted = outcome(folder, store(folder, texts, "as it is", [1], ["jsonl"]), validation, False)
    assert wanted[1].keys() == {"texts", "v"} and wanted[3]["v"] < 0.2
    return texts, validation, wanted


@settings(max_examples=12)
@given(layouts, st.booleans())
def test_a_run_has_the_same_tokenizer_held_out_text_and_overlap(small, tmp_path_factory, layout, streaming):
    texts, validation, (vocabulary, rows, tokens, overlap) = small
    folder = tmp_path_factory.mktemp("stored")
    found = outcome(folder, store(folder, texts, **layout), validation, streaming)
    assert found == (vocabulary, rows, tokens, pytest.approx(overlap, abs=0.002))


@pytest.fixture(scope="module")
def large():
    """Sorted by language, of which one packs three times as well. A sample takes a twentieth of it."""
    return distinct_documents(6000) + english(6000)


@settings(max_examples=10)
@given(layouts)
def test_the_size_and_the_sample_follow_the_text(large, tmp_path_factory, layout):
    documents = Documents(store(tmp_path_factory.mktemp("stored"), large, **layout))
    sizes = np.array([len(text.encode()) for text in large])
    source = TextSource(documents)
    assert source.size == pytest.approx(sizes.sum(), rel=0.1)
    sample = source.sample(sizes.sum() // 20).documents  # For the tokenizer, and to choose the held-out text from.
    sampled = np.array([len(text.encode()) for text in sample])
    assert sampled.sum() == pytest.approx(sizes.sum() / 20, rel=0.25)
    share = np.average([text.isascii() for text in sample], weights=sampled)
    assert share == pytest.approx(sizes[6000:].sum() / sizes.sum(), abs=0.1)


@pytest.mark.parametrize("suffix", ["jsonl.gz", "parquet"])
def test_a_streamed_epoch_of_one_large_file_has_its_true_length(suffix, large, tmp_path):
    """The cache is so small that it takes many eras. The first rows of the row group are longer than the rest."""
    texts = sorted(large[:6000], key=len, reverse=True) + distinct_documents(20_000, 1, sentences=1)
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    folder = store(tmp_path, texts, "as it is", [1], [suffix])
    small = write_jsonl(tmp_path / "small.jsonl", distinct_documents(50, 2))
    words = f"--train_file {folder} {small} --tokenizer_name {tmp_path}/tokenizer --output_dir {tmp_path}/run"
    with hp.Recipe(hp.RecipeArguments, f"{words} --streaming --cache_limit 4MB".split()) as recipe:
        train, _ = recipe.load_windows(hp.DataCollatorForCausalLM(recipe.load_tokenizer(), 64), "tokens")
    tokens = sum(len(text) + 1 for text in texts)
    assert train.datasets[0].is_estimate and 64 * len(train.datasets[0]) == pytest.approx(tokens, rel=0.1)
    assert estimate_tokens(Documents(folder), Vocabulary.of(TOKENIZER)) == pytest.approx(tokens, rel=0.1)


def test_a_large_file_beside_many_small_ones_gives_its_share_of_the_held_out_text(large, tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    folder = store(tmp_path, large[:8000], "as it is", [600] + [1] * 200, ["jsonl.gz"])
    words = f"--train_file {folder} --tokenizer_name {tmp_path}/tokenizer --output_dir {tmp_path}/run"
    with hp.Recipe(hp.RecipeArguments, f"{words} --streaming --cache_limit 4MB".split()) as recipe:
        _, held_out = recipe.load_windows(hp.DataCollatorForCausalLM(recipe.load_tokenizer(), 64), "tokens")
        chinese = TOKENIZER.convert_tokens_to_ids("。")
        assert np.mean([chinese in ids for ids in held_out.datasets[0].corpus]) == pytest.approx(0.75, abs=0.12)


@given(st.lists(st.text("ab", min_size=1, max_size=5), max_size=60), st.integers(0, 200), st.randoms())
def test_a_sample_of_passages_does_not_depend_on_their_order(texts, size, generator):
    sample = sample_passages(texts, size)
    assert sample == sample_passages(generator.sample(texts, len(texts)), size)
    assert sorted(sample) == sorted(texts) if sum(map(len, texts)) <= size else sum(map(len, sample)) <= 1.03 * size + 5


def test_a_sample_reaches_the_end_of_a_book_and_no_repeated_passage_fills_it():
    book = "".join(f"{number:05}" for number in range(100_000))
    sample = sample_passages([book], 100_000)
    assert {text[0] for text in sample} == set("0123456789")
    repeated = sample[-1]  # It is sure to be drawn.
    assert sample_passages([book, *[repeated] * 500], 100_000).count(repeated) == 2
