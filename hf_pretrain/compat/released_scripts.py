"""For scripts that train inside a `Recipe`, and call neither `Recipe.train` nor `Recipe.plan_run`.

Earlier releases had no `plan_run`, so such scripts must keep working. Our own code needs none of this.
"""

import contextvars
from typing import TYPE_CHECKING, Any, Self

import torch
from transformers import TrainingArguments

from ..data.sampling.stream import SampleStream
from ..interfaces import CollateFn

if TYPE_CHECKING:
    from ..runner.recipe import Recipe
    from ..training.folder import RunFolder
    from ..training.run import TrainingRun

_open: contextvars.ContextVar["ReleasedScripts | None"] = contextvars.ContextVar("open_recipe", default=None)


def recipe_run(
    args: TrainingArguments, model: torch.nn.Module | None, collator: CollateFn | None, stream: SampleStream | None
) -> "TrainingRun | None":
    """For our Trainer or loop: a run of the `Recipe` that has `args.output_dir` open, unless that is training."""
    scripts = _open.get()
    if scripts is None or not scripts.folder.is_for(args) or scripts.folder.holders > 1:
        return None
    if model is None or collator is None or stream is None:
        return scripts.recipe._new_run()
    return scripts.recipe.plan_run(model, collator, stream)


class ReleasedScripts:
    """While entered, `recipe_run` finds the recipe.

    The stock Trainer, or a loop of the script's own, asks for no run. There the output bias is initialised, or the
    dry run ends, when the script first uses the model after the recipe has made its `stream`.
    """

    def __init__(self, recipe: "Recipe[Any]", folder: "RunFolder") -> None:
        self.recipe, self.folder = recipe, folder
        self.stream: SampleStream | None = None
        self._watched: tuple[torch.nn.Module, CollateFn, torch.utils.hooks.RemovableHandle] | None = None

    def __enter__(self) -> Self:
        self._token = _open.set(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _open.reset(self._token)
        if kind is None:
            self._on_use()

    def watch(self, model: torch.nn.Module, collator: object) -> None:
        self.stop_watching()
        if callable(collator):
            self._watched = model, collator, model.register_forward_pre_hook(lambda *_: self._on_use())
        if self.recipe.args.dry_run:  # A model with no weights cannot even be moved.
            vars(model)["_apply"] = lambda *_, **__: self._on_use() or model

    def stop_watching(self) -> None:
        if self._watched is not None:
            self._watched[2].remove()
        self._watched = None

    @torch.compiler.disable
    def _on_use(self) -> None:
        if self._watched is None or self.stream is None:
            return
        model, collator, _ = self._watched
        self.stop_watching()
        if self.recipe.args.dry_run:
            self.recipe.plan_run(model, collator, self.stream)
        self.recipe._initialize_bias(collator, self.stream)
