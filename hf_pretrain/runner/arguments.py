"""A stock Trainer's `training_args.bin` may name this module as the home of its class."""

from .settings.arguments import RecipeArguments

__all__ = ["RecipeArguments"]
