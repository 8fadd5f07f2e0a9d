"""Our collators take what those of transformers take, and give what they give."""

import copy

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

import hf_pretrain as hp
from hf_pretrain.metrics.step_stats import count_batch

from ..parts import CHINESE, ENGLISH, arguments, counting_tokenizer, make_model, make_tokenizer, real, same_batches
from .test_contracts import NOISY, OBJECTIVES, WORDPIECE, every_objective, make

COUNTING, UNKNOWN, START, END = counting_tokenizer(300), 1, 2, 3
TEXT = list(range(200, 224))
# Blocks of 24 ids, and of nearly 24, with each kind of edge that cutting a stream of wrapped texts leaves.
BLOCKS = [
    TEXT,
    TEXT[:23],
    [START, *TEXT[:23]],
    [*TEXT[:23], END],
    [START, *TEXT[:22], END],
    [END, START, *TEXT[:20], END, START],
    [*TEXT[:10], END, START, *TEXT[10:22]],
]


def restored(batch, name, row):
    """The ids that a row of a batch was made from."""
    inputs, labels = real(batch, "input_ids", row), real(batch, "labels", row)
    if name == "mlm":
        return torch.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])[row, : len(inputs)].tolist()
    if OBJECTIVES[name][1] != "t5":
        return labels
    spans = {}
    for token in labels[1:-1]:
        if 5 <= token < 105:
            span = spans[token] = []
        else:
            span.append(token)
    return [token for one in inputs for token in spans.get(one, [one])]


@every_objective
def test_ids_that_fit_lose_no_token(name):
    spelled = {"denoisers": [hp.Denoiser("R", 0.15, 3, "w290 w291")]} if name == "ul2" else {}
    batch = make(name, COUNTING, 24, **spelled)(BLOCKS * 8)
    assert all(values.shape[1] <= 24 for values in batch.values())
    for row, block in enumerate(BLOCKS * 8):
        found = [token for token in restored(batch, name, row) if token not in (290, 291)]
        assert any(found[at : at + len(block)] == block for at in range(2))
    if "decoder_input_ids" in batch:
        is_label = batch["labels"][:, 1:] != -100
        assert torch.equal(batch["decoder_input_ids"][:, 1:][is_label], batch["labels"][:, :-1][is_label])


def test_end_tokens_at_the_edges_of_a_block_are_no_padding():
    tokenizer = copy.deepcopy(make_tokenizer("bpe"))
    block = [tokenizer.eos_token_id] * 3 + [300] + [tokenizer.eos_token_id] * 3
    for pad, row in ((None, {}), (tokenizer.eos_token, {"attention_mask": [1] * 7})):
        tokenizer.pad_token = pad
        assert make("causal", tokenizer)([row | {"input_ids": block}])["labels"].tolist() == [block]


def test_pairs_keep_their_types():
    pairs = WORDPIECE(CHINESE[:2], CHINESE[2:4], padding="max_length", max_length=40, return_token_type_ids=True)
    rows = [{name: values[row] for name, values in pairs.items()} for row in range(2)]
    for name in ("mlm", "causal"):
        types = make(name, pad_to_multiple_of=40)(rows)["token_type_ids"]
        assert types.tolist() == pairs["token_type_ids"] and types.any()

    bare = [{"input_ids": TEXT[:size], "token_type_ids": [0, 0] + [1] * (size - 2)} for size in (3, 5, 6, 9)]
    assert make("mlm", COUNTING, 6)(bare)["token_type_ids"].tolist() == [
        [0, 0, 0, 1, 1, 0],
        [0, 0, 1, 1, 1, 1],
        [0, 0, 1, 1, 1, 1],
        [0, 0, 0, 1, 1, 1],
    ]


@every_objective
def test_batches_move_and_come_as_tensors_or_arrays(name):
    ids = WORDPIECE(CHINESE[:2]).input_ids
    batch = make(name, return_tensors="pt")([{"input_ids": row} for row in ids])
    assert isinstance(batch, BatchEncoding) and copy.copy(batch).to("meta").labels.is_meta
    assert same_batches(make(name)([ids[0], torch.tensor(ids[1])], return_tensors="pt"), batch)
    for arrays in (make(name, return_tensors="np")(ids), make(name)(ids, return_tensors="np")):
        assert isinstance(arrays["labels"], np.ndarray) and arrays["labels"].tolist() == batch["labels"].tolist()
    with pytest.raises(hp.InputError, match="'pt' or 'np'"):
        make(name, return_tensors="tf")


@every_objective
def test_the_unknown_token_is_an_input_and_never_a_label(name):
    spelled = {"denoisers": [hp.Denoiser("R", 0.5, 3)]} if name == "ul2" else {}
    rows = [[START, *[UNKNOWN, stand_in, UNKNOWN] * 4, END] for stand_in in (200, 201, 202, 203) * 8]
    batch = make(name, COUNTING, **spelled)(rows)
    assert UNKNOWN in batch["input_ids"] and UNKNOWN not in batch["labels"]
    if name == "mlm":
        assert (batch["labels"] >= 200).any(1).all()
        return
    known = make(name, COUNTING, **spelled)([[250 if token == UNKNOWN else token for token in row] for row in rows])
    assert torch.equal(batch["labels"], known["labels"].masked_fill(known["labels"] == 250, -100))
    assert torch.equal(count_batch(batch, False)[:3], count_batch(known, False)[:3])
    if name != "causal":
        inputs = known["decoder_input_ids"]
        assert torch.equal(batch["decoder_input_ids"], inputs.masked_fill(inputs == 250, UNKNOWN))


@pytest.mark.parametrize("role", ["eos_token", "bos_token", "pad_token"])
def test_an_unknown_token_with_another_role_stays_a_label(role):
    tokenizer = copy.deepcopy(make_tokenizer("bpe"))
    tokenizer.unk_token = getattr(tokenizer, role)
    ids = [300, tokenizer.unk_token_id, 301]
    assert make("causal", tokenizer)([ids])["labels"].tolist() == [ids]


def test_the_figures_cover_only_what_the_tokenizer_spells(tmp_path):
    model, ids = make_model("gpt2", COUNTING), torch.tensor([200, UNKNOWN, UNKNOWN, 201, UNKNOWN, 202])
    model.lm_head.weight.data[UNKNOWN] = 100 * model.transformer.ln_f.bias.data.fill_(1)  # It always answers "unknown".
    losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, [2, 4]], ids[[3, 5]], reduction="sum").item()
    results = hp.PretrainTrainer(model, arguments(tmp_path), make("causal", COUNTING)).evaluate([{"input_ids": ids}])
    assert results["eval_accuracy"] == 0 and results["eval_loss"] == pytest.approx(losses / 2, rel=1e-4)
    assert results["eval_bits_per_byte"] == pytest.approx(losses / np.log(2) / len(" w201 w202"), rel=1e-4)


@pytest.mark.parametrize("name", NOISY)
def test_fixed_noise_depends_on_the_row_alone(name):
    rows, collator = ["".join(CHINESE), " ".join(ENGLISH[:2])], make(name).with_fixed_noise()
    assert real(collator(rows), "input_ids", 1) == real(collator(rows[1:]), "input_ids", 0)
