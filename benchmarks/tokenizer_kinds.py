"""Tokens per character of the causal BPE and of WordPiece: python -m benchmarks.tokenizer_kinds FILE --test FILE"""

import argparse
from pathlib import Path

from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.reading.records import ReadOptions
from hf_pretrain.text.tokenization.tokenizers import Kind, train_tokenizer

from .bench import table

SETUPS: list[tuple[Kind, int]] = [("wordpiece", 32000), ("bpe", 4000), ("bpe", 16000), ("bpe", 32000)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", nargs="+")
    parser.add_argument("--test", nargs="+", required=True, help="Files that no tokenizer is trained on.")
    args = parser.parse_args()
    tests, rows = [list(Documents(path, ReadOptions())) for path in args.test], []
    for kind, size in SETUPS:
        tokenizer = train_tokenizer(Documents(args.train, ReadOptions()), size, kind, causal=True)
        rows.append([kind, f"{len(tokenizer):,}"])
        for texts in tests:
            ids = tokenizer(texts).input_ids
            same = sum(map(str.__eq__, tokenizer.batch_decode(ids), texts)) / len(texts)
            rows[-1].append(f"{sum(map(len, ids)) / sum(map(len, texts)):.3f} ({same:.0%})")
    title = "Tokens per character (and the documents that decode to themselves)"
    table(title, ["Kind", "Tokens", *(Path(path).stem for path in args.test)], rows)


if __name__ == "__main__":
    main()
