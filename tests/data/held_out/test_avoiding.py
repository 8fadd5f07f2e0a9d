"""Text that is held out after a run has begun is in none of its rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_pretrain as hp
from hf_pretrain.data.formats.megatron import index_bytes
from hf_pretrain.data.held_out.avoiding import AvoidingWindows
from hf_pretrain.data.held_out.spans import joined, outside

from ...parts import counting_tokenizer

TOKENIZER = counting_tokenizer()
FIRST = 100


@pytest.mark.parametrize("start_token", [None, 50])
@given(st.lists(st.integers(1, 30), min_size=12, max_size=20), st.data())
def test_exactly_the_rows_with_that_text_are_replaced(tmp_path_factory, start_token, lengths, data):
    """The documents gain end tokens, and some were removed before the run began."""
    folder, total = tmp_path_factory.mktemp("ids"), sum(lengths)
    np.arange(FIRST, FIRST + total, dtype="<u2").tofile(folder / "a.bin")
    (folder / "a.idx").write_bytes(index_bytes(np.array(lengths), "<u2"))
    edges = np.cumsum([0, *lengths]).tolist()
    documents = st.lists(st.integers(0, len(lengths) - 1), min_size=1, max_size=2)
    removed, avoided = (joined((edges[one], edges[one + 1]) for one in data.draw(documents)) for _ in range(2))
    options = {"tokenizer": TOKENIZER, "spans": outside(removed, total), "start_token_id": start_token}
    windows = hp.MemmapDataset(folder / "a.bin", 3, **options)
    unwanted = {FIRST + token for start, stop in avoided for token in range(start, stop)}
    numbers = np.arange(len(windows))
    for epoch in range(2):
        before, after = (
            [row["input_ids"].tolist() for row in one.draw(numbers, numbers * 0 + epoch, None)]
            for one in (windows, AvoidingWindows(windows, avoided))
        )
        assert unwanted.isdisjoint(token for row in after for token in row)
        changed = [old for old, new in zip(before, after, strict=True) if old != new]
        assert all(unwanted.intersection(row) or min(row) < FIRST for row in changed)
