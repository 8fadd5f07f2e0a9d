"""For scripts that train inside a `Recipe`, and call neither `Recipe.train` nor `Recipe.plan_run`.

Earlier releases had no `plan_run`, so such scripts must keep working. Our own recipes rely on none of this.
"""

import contextvars
import functools
from typing import TYPE_CHECKING, Any, Self

import torch
from transformers import TrainingArguments

from ..data.sampling.stream import SampleStream
from ..errors import InputError
from ..interfaces import CollateFn

if TYPE_CHECKING:
    from ..runner.recipe import Recipe
    from ..training.folder import RunFolder
    from ..training.run import TrainingRun

_open: contextvars.ContextVar["ReleasedScripts | None"] = contextvars.ContextVar("open_recipe", default=None)
# To move, shard, optimize, call, save or copy a model is to call one of these.
_USES = ("_apply", "named_modules", "_call_impl", "state_dict", "__getstate__")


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
    dry run ends, when the script first uses the model after the recipe has made its stream.
    """

    def __init__(self, recipe: "Recipe[Any]", folder: "RunFolder") -> None:
        self.recipe, self.folder = recipe, folder
        self.collator: object = None  # The one that `load_model` was given.
        self._watched: tuple[torch.nn.Module, CollateFn, SampleStream] | None = None

    def __enter__(self) -> Self:
        self._token = _open.set(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _open.reset(self._token)
        if kind is None:
            self._on_use()
        self.stop_watching()

    def watch(self, stream: SampleStream) -> None:
        self.stop_watching()
        model, collator = self.recipe._model, self.collator
        if model is not None and callable(collator):
            self._watched = model, collator, stream
            vars(model).update({name: functools.partial(self._use, model, name) for name in _USES})
        elif self.recipe.args.dry_run:  # Nothing could keep the script from training.
            raise InputError("--dry_run needs a script that calls recipe.load_model before it loads the data.")

    def stop_watching(self) -> None:
        if self._watched is not None:
            for name in _USES:
                del vars(self._watched[0])[name]
        self._watched = None

    def _use(self, model: torch.nn.Module, method: str, *args: object, **kwargs: object) -> object:
        self._on_use()
        return getattr(model, method)(*args, **kwargs)

    @torch.compiler.disable
    def _on_use(self) -> None:
        if self._watched is not None:
            model, collator, stream = self._watched
            self.stop_watching()
            if self.recipe.args.dry_run:
                self.recipe.plan_run(model, collator, stream)
            self.recipe._initialize_bias(collator, stream)
