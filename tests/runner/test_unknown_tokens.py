"""Text that the tokenizer cannot spell is measured, and refused if there is much of it."""

import pytest

from ..launching import flags, run_recipe
from ..parts import distinct_documents, make_tokenizer, write_jsonl


def run(folder, unknown, more):
    """Each document has 99 other tokens and its end token."""
    make_tokenizer("wordpiece").save_pretrained(folder / "tokenizer")
    texts = [(text * 2)[:99] + "龘" * unknown for text in distinct_documents(100)]
    more = f"--tokenizer_name {folder}/tokenizer --max_steps 1 {more}"
    return run_recipe("mlm", flags(write_jsonl(folder / "a.jsonl", texts), folder / "run", more))


@pytest.mark.parametrize("more", ["", "--streaming"])
def test_the_card_gives_their_share(more, tmp_path):
    assert run(tmp_path, 4, more) == 0
    assert "| a | 3.8% |" in (tmp_path / "run/README.md").read_text()


def test_over_a_twentieth_is_refused_with_a_flag_that_helps(tmp_path, capsys):
    for more in ("", "--streaming"):
        assert run(tmp_path, 7, more) == 2
        error = capsys.readouterr().err
        assert "6.5% of the tokens of a are the unknown token" in error and "--add_unknown_characters" in error
    assert run(tmp_path, 7, "--add_unknown_characters") == 0
