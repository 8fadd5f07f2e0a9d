"""The text of docs/flags.md, from the recipes' arguments."""

import importlib
import pkgutil
from collections.abc import Iterator

import hf_pretrain.recipes

from hf_pretrain import PretrainArguments, RecipeArguments
from hf_pretrain.runner.settings.help import RECIPE_GROUP, Flag, grouped_flags

_INTRODUCTION = """\
# Flags

<!-- Written by `make docs` from the arguments. Do not edit it here. -->

Every recipe takes these flags, and all those of transformers' `TrainingArguments`, which `--help-all` lists. Each is
also a key in a [config file](recipes.md#config-files). Give a switch the value `false` to turn it off.

- The defaults are those of a new run on your own text. A resumed run keeps
  [its own settings](resume.md#what-a-resume-takes).
- A default with \\* is that of `--model_size small`. It changes with the
  [size and the starting point](recipes.md#three-ways-to-start).
- A flag with † is also a field of `PretrainArguments`, whose defaults can differ from a recipe's."""


def flags_page() -> str:
    shared = grouped_flags(RecipeArguments)
    known = {flag for flags in shared.values() for flag in flags}
    parts = [_INTRODUCTION, *(_table(title, flags) for title, flags in shared.items())]
    for name, kind in _recipes():
        groups = grouped_flags(kind)
        own = groups.pop(RECIPE_GROUP, [])
        changed = [flag for flags in groups.values() for flag in flags if flag not in known]
        parts.append(_table(f"The `{name}` recipe", own + changed))
    return "\n\n".join(parts) + "\n"


def _recipes() -> Iterator[tuple[str, type[RecipeArguments]]]:
    for name in sorted(module.name for module in pkgutil.iter_modules(hf_pretrain.recipes.__path__)):
        module = importlib.import_module(f"hf_pretrain.recipes.{name}")
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, RecipeArguments) and value.__module__ == module.__name__:
                yield name, value


def _table(title: str, flags: list[Flag]) -> str:
    return "\n".join([f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|", *map(_row, flags)])


def _row(flag: Flag) -> str:
    default = flag.default and f"`{flag.default}`" + "\\*" * flag.default_varies
    if flag.stock and not flag.default_varies:  # It may differ between versions of transformers.
        default = "transformers'"
    choices = f" One of: {', '.join(f'`{choice}`' for choice in flag.choices)}." if flag.choices else ""
    meaning = (flag.help + ("" if flag.stock else choices)).replace("|", "\\|")
    mark = " †" if flag.name in PretrainArguments.__dataclass_fields__ else ""
    return f"| `--{flag.name}`{mark} | {default} | {meaning} |"
