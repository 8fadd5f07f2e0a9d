import dataclasses
import importlib
import re

import pytest

from hf_pretrain import RecipeArguments, flag
from hf_pretrain.runner.settings import help as help_module
from hf_pretrain.runner.settings.flags import parse_flags

from ...test_public import RECIPES, own_flags


@pytest.fixture
def printed(capsys, monkeypatch):
    def run(kind, word="--help", columns=100):
        monkeypatch.setenv("COLUMNS", str(columns))
        with pytest.raises(SystemExit) as end:
            parse_flags(kind, [word])
        assert end.value.code == 0
        return capsys.readouterr().out

    return run


def described(text):
    return re.findall(r"^  --(\w+)", text, re.MULTILINE)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_help_is_short_and_names_all_our_flags(recipe, printed):
    kind = getattr(importlib.import_module(f"hf_pretrain.recipes.{recipe}"), f"{RECIPES[recipe]}Arguments")
    text = printed(kind)
    assert len(text.splitlines()) <= 100 and max(map(len, text.splitlines())) <= 100
    assert "train_file" in described(text)[:10]
    assert {"max_steps", *own_flags(kind, RecipeArguments)} <= set(described(text))
    assert set(own_flags(kind, help_module.TrainingArguments)) <= set(re.findall(r"--(\w+)", text))
    assert "--ddp_timeout" not in text and "--help-all" in text


def test_help_all_describes_every_flag_once(printed):
    names = [field.name for field in dataclasses.fields(RecipeArguments) if field.init]
    assert sorted(described(printed(RecipeArguments, "--help-all"))) == sorted(names)


def test_a_users_own_flags_and_defaults_are_shown(printed):
    @dataclasses.dataclass
    class Mine(RecipeArguments):
        shade: float = flag(0.25, "Up to 100% of it.")
        undescribed: list[int] = dataclasses.field(default_factory=lambda: [1, 2])
        max_steps: int = 77

    text = printed(Mine)
    assert re.search(r"This recipe:\n  --shade +Up to 100% of it. \[0.25\]\n  --undescribed +\[1 2\]", text)
    assert re.search(r"--max_steps +The run's length.* \[77\]", text)


def test_a_default_is_the_one_that_a_run_gets(printed):
    length = RecipeArguments.defaults({"train_file": ["a.txt"]})["max_length"]
    assert length != RecipeArguments.max_length
    text = printed(RecipeArguments)
    assert re.search(rf"--max_length .* \[{length}\*\]", text) and re.search(r"--learning_rate .* \[by rule\]", text)


def test_a_flag_in_no_group_still_appears(printed, monkeypatch):
    monkeypatch.setitem(help_module._GROUPS, "Data", ("", ""))
    assert "train_file" in described(printed(RecipeArguments).partition("\nOther:")[2])
