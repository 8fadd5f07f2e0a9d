"""What new tokens save, and the first loss with them: python -m benchmarks.vocabulary TEXT.jsonl

The tokens are learnt from the first nine tenths of the documents. Both figures are measured on the last tenth.
"""

import argparse
import copy
import time
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from hf_pretrain.modeling.vocabulary import add_rows
from hf_pretrain.text.reading.documents import Documents
from hf_pretrain.text.reading.records import ReadOptions
from hf_pretrain.text.tokenization.extension import extend_vocabulary
from hf_pretrain.text.tokenization.tokenizers import load_tokenizer
from hf_pretrain.text.tokenization.vocabulary import Vocabulary


@torch.no_grad()
def mean_loss(model: PreTrainedModel, rows: Sequence[torch.Tensor]) -> float:
    total = sum(model(row[None], labels=row[None]).loss.item() * (len(row) - 1) for row in rows)
    return total / sum(len(row) - 1 for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rows", type=int, default=16, help="The loss is taken on this many rows of 64 tokens.")
    args = parser.parse_args()
    texts = list(Documents(args.text, ReadOptions()))
    learnt, held_out = texts[: len(texts) * 9 // 10], texts[len(texts) * 9 // 10 :]

    tokenizer = load_tokenizer(args.model)
    old, start = Vocabulary(tokenizer), time.perf_counter()
    count = extend_vocabulary(tokenizer, learnt, args.tokens)
    print(f"Learnt {count:,} tokens from {sum(map(len, learnt)):,} characters in {time.perf_counter() - start:.0f} s")
    new = Vocabulary(tokenizer)
    before, after = (len(one.encode(held_out)[0]) / sum(map(len, held_out)) for one in (old, new))
    print(f"Tokens per character on {len(held_out):,} held-out documents: {before:.3f} before, {after:.3f} after")

    chosen = held_out[:: max(len(held_out) // args.rows, 1)][: args.rows]
    rows = [torch.from_numpy(new.encode([text])[0][:64]) for text in chosen]
    ours = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    default = copy.deepcopy(ours)
    add_rows(ours, new, len(old))
    torch.manual_seed(0)
    default.resize_token_embeddings(len(new))
    print(f"First loss: {mean_loss(ours, rows):.2f}, and {mean_loss(default, rows):.2f} with transformers' resize")


if __name__ == "__main__":
    main()
