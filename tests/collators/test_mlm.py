import numpy as np
import pytest
import torch

from hf_pretrain import DataCollatorForWholeWordMLM as Mlm

from ..parts import counting_tokenizer, make_tokenizer


def test_a_two_character_word_is_chosen_whole_and_replaced_by_the_rule():
    tokenizer = make_tokenizer("wordpiece")
    batch = Mlm(tokenizer)(["语言"] * 10_000)
    inputs, labels = batch["input_ids"][:, 1:3], batch["labels"][:, 1:3]
    assert (labels == torch.tensor(tokenizer.convert_tokens_to_ids(["语", "言"]))).all()
    assert (inputs == tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.01)
    assert (inputs == labels).float().mean() == pytest.approx(0.1, abs=0.01)
    assert (batch["labels"][:, [0, 3]] == -100).all()


@pytest.mark.parametrize("longest", [1, 3])
def test_the_rate_and_the_runs(longest):
    batch = Mlm(counting_tokenizer(), max_ngram=longest)([{"input_ids": np.arange(200, 500)}] * 500)
    chosen = (batch["labels"] != -100)[:, 1:-1]
    assert chosen.float().mean() == pytest.approx(0.15, abs=0.002)
    assert (batch["input_ids"][:, 1:-1] == torch.arange(200, 500))[~chosen].all()
    followed = (chosen[:, 1:] & chosen[:, :-1]).sum() / chosen.sum()
    assert followed == pytest.approx(0.15 if longest == 1 else 0.45, abs=0.02)


def test_latin_words_are_chosen_whole(tokenizer):
    labels = Mlm(tokenizer)(["The lighthouse keeper"] * 100)["labels"]
    chosen = {tokenizer.decode(row[row != -100]).replace(" ", "") for row in labels}
    assert (
        {"The", "lighthouse", "keeper"}
        <= chosen
        <= {"The", "lighthouse", "keeper", "Thelighthouse", "Thekeeper", "lighthousekeeper"}
    )
