"""AdamW, or Muon for the hidden matrices and AdamW for the rest."""

import collections
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
from transformers import PreTrainedModel, Trainer

from ...checkpointing.identity import has_group_rates, stock_optimizer_name
from ...errors import InputError
from ...interfaces import Json
from ...modeling.roles import Role, Weight, weights_of
from ..arguments import PretrainArguments
from .earlier_groups import accept_earlier_groups, groups_by_shape
from .muon import Muon

_WITH_OWN_RATE = (Role.EMBEDDING, Role.HEAD, Role.POSITION)


def has_muon(weight: Weight, args: PretrainArguments) -> bool:
    return args.optimizer == "muon" and weight.role == Role.MATRIX


def moments_of(weight: Weight, args: PretrainArguments) -> int:
    """How many tensors of its size the optimizer keeps."""
    if not weight.parameter.requires_grad:
        return 0
    return 1 if has_muon(weight, args) else 2


def without_vectors(model: torch.nn.Module, names: list[str]) -> list[str]:
    """Those of the parameters' `names` that may get weight decay."""
    named = zip(model.named_parameters(), weights_of(model), strict=True)
    vectors = {name for (name, _), weight in named if weight.role == Role.VECTOR}
    return [name for name in names if name not in vectors]


def parameter_groups(model: torch.nn.Module, args: PretrainArguments) -> list[Json]:
    """Vectors get no weight decay, and neither do tables that have rates of their own."""
    groups = collections.defaultdict(list)
    for weight in weights_of(model):
        if weight.parameter.requires_grad:
            table = weight.role if weight.role in _WITH_OWN_RATE and has_group_rates(args) else ""
            groups[table, weight.role != Role.VECTOR and not table, has_muon(weight, args)].append(weight.parameter)
    return [
        {"params": parameters, "weight_decay": args.weight_decay * decayed, "muon": hidden}
        | ({"lr": args.learning_rate * getattr(args, f"{table}_lr_ratio")} if table else {})
        for (table, decayed, hidden), parameters in sorted(groups.items())
    ]


def make_optimizer(
    model: torch.nn.Module, args: PretrainArguments, checkpoint: Path | None = None
) -> torch.optim.Optimizer:
    """Muon if `args.optimizer` asks for it. Otherwise the stock optimizer that `args.optim` names.

    Under DeepSpeed, give it the `checkpoint` that it will load.
    """
    optimizer = _new_optimizer(model, args)
    accept_earlier_groups(optimizer, groups_by_shape(model, args), model, args, checkpoint)
    return optimizer


def _new_optimizer(model: torch.nn.Module, args: PretrainArguments) -> torch.optim.Optimizer:
    if args.optimizer != "muon" and stock_optimizer_name(args) != "adamw":
        kind, options = Trainer.get_optimizer_cls_and_kwargs(args, cast(PreTrainedModel, model))
        if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)) or "optimizer_dict" in options:
            raise InputError(
                f"--optim {stock_optimizer_name(args)} needs the Trainer. Choose another for a plain loop."
            )
        return cast(Callable[..., torch.optim.Optimizer], kind)(
            options.pop("params", parameter_groups(model, args)), **options
        )
    settings: Json = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    settings["fused"] = args.device.type in ("cpu", "cuda")
    if args.optimizer == "muon":
        settings["momentum"] = args.muon_momentum
        return Muon(parameter_groups(model, args), settings, replicated=args.world_size > 1, bf16=args.bf16)
    return torch.optim.AdamW(parameter_groups(model, args), **settings)


class OptimizerSettings:
    """Loading a checkpoint brings back its rate, decay and betas. This puts the run's own in their place again."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
    ) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        names = ("initial_lr", "weight_decay", "betas", "eps", "momentum")
        self._groups = [{name: group[name] for name in names if name in group} for group in optimizer.param_groups]

    def reapply(self) -> None:
        groups, scheduler = self.optimizer.param_groups, self.scheduler
        for group, settings in zip(groups, self._groups, strict=True):
            group.update(settings)
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            scheduler.base_lrs = [group["initial_lr"] for group in groups]
            scheduler.last_epoch -= 1
            with warnings.catch_warnings(action="ignore"):  # About stepping before the optimizer has.
                scheduler.step()
