"""AdamW, or Muon for the hidden matrices and AdamW for the rest."""

import collections
import warnings
from collections.abc import Callable
from typing import cast

import torch
from transformers import PreTrainedModel, Trainer

from ...checkpointing.identity import has_group_rates, stock_optimizer_name
from ...compat.deepspeed import full_shape
from ...errors import InputError
from ...interfaces import Json
from ...modeling.facts import output_head, table_roles
from ..arguments import PretrainArguments
from .muon import Muon


def looked_up(model: torch.nn.Module) -> set[int]:
    """The ids of the parameters of the embeddings and the output head."""
    tables: list[torch.nn.Module] = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    if (head := output_head(model)) is not None:
        tables.append(head)
    return {id(parameter) for module in tables for parameter in module.parameters()}


def is_hidden_matrix(parameter: torch.Tensor, tables: set[int], args: PretrainArguments) -> bool:
    """Whether Muon trains it. Embeddings and the output head stay with AdamW."""
    return args.optimizer == "muon" and parameter.ndim == 2 and id(parameter) not in tables


def parameter_groups(model: torch.nn.Module, args: PretrainArguments) -> list[Json]:
    """Vectors (biases and norms) get no weight decay, and neither do tables that have rates of their own."""
    tables, roles = looked_up(model), table_roles(model) if has_group_rates(args) else {}
    groups = collections.defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            role = roles.get(id(parameter), "")
            decayed = len(full_shape(parameter)) >= 2 and not name.endswith("bias") and not role
            groups[role, decayed, is_hidden_matrix(parameter, tables, args)].append(parameter)
    return [
        {"params": parameters, "weight_decay": args.weight_decay * decayed, "muon": hidden}
        | ({"lr": args.learning_rate * getattr(args, f"{role}_lr_ratio")} if role else {})
        for (role, decayed, hidden), parameters in sorted(groups.items())
    ]


def make_optimizer(model: torch.nn.Module, args: PretrainArguments) -> torch.optim.Optimizer:
    """Muon if `args.optimizer` asks for it. Otherwise the stock optimizer that `args.optim` names."""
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
