"""AdamW, or Muon for the hidden matrices and AdamW for the rest."""

import collections
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.adamw import adamw

# The quintic of Jordan et al. (2024). It lands singular values near 1, which is as good as on it.
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


def parameter_groups(model: Any, args: Any) -> list[dict[str, Any]]:
    """Vectors (biases and norms) get no weight decay. Embeddings and the output head stay with AdamW."""
    tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    if head := hasattr(model, "get_output_embeddings") and model.get_output_embeddings():
        tables.append(head)
    looked_up = {id(parameter) for module in tables for parameter in module.parameters()}
    groups = collections.defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            hidden = args.optimizer == "muon" and parameter.ndim == 2 and id(parameter) not in looked_up
            groups[parameter.ndim >= 2 and not name.endswith("bias"), hidden].append(parameter)
    return [
        {"params": parameters, "weight_decay": args.weight_decay * decayed, "muon": hidden}
        for (decayed, hidden), parameters in sorted(groups.items())
    ]


def make_optimizer(model: Any, args: Any) -> torch.optim.Optimizer:
    settings = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    settings["fused"] = args.device.type in ("cpu", "cuda")
    if args.optimizer == "muon":
        return Muon(parameter_groups(model, args), settings | {"momentum": args.muon_momentum})
    return torch.optim.AdamW(parameter_groups(model, args), **settings)


class OptimizerSettings:
    """Loading a checkpoint brings back its rate, decay and betas. This puts the run's own in their place again."""

    def __init__(self, optimizer: Any, scheduler: Any = None) -> None:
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


def orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """The nearest matrices, roughly, whose singular values are all 1. Works on the last two dimensions."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    fast = matrices.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    x = (matrices.mT if tall else matrices).float()
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-12)).to(torch.bfloat16 if fast else torch.float32)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """One optimizer for both kinds of group, as the Trainer and Accelerate expect.

    `torch.optim.Muon` takes matrices only, and works in bfloat16, which is four times slower on most CPUs. Updates
    are scaled to AdamW's typical size (Liu et al., 2025), so one learning rate serves both.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            (self._muon_step if group["muon"] else self._adamw_step)(parameters, group)

    def _muon_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        by_shape = collections.defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        for shape, alike in by_shape.items():
            together = max((1 << 26) // shape.numel(), 1)  # One batched product, within a few hundred megabytes.
            for batch in (alike[at : at + together] for at in range(0, len(alike), together)):
                updates = orthogonalise(torch.stack([self._nesterov(one, group["momentum"]) for one in batch]))
                for parameter, update in zip(batch, updates, strict=True):
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(_sharded_like(parameter, update), alpha=group["lr"] * 0.2 * max(shape) ** 0.5)

    def _nesterov(self, parameter: Any, momentum: float) -> torch.Tensor:
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        direction = parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - momentum), momentum)
        return direction.full_tensor() if hasattr(direction, "full_tensor") else direction

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=parameter.device if group["fused"] else "cpu")
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        first, second, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "fused")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(parameters, [parameter.grad for parameter in parameters], first, second, [], steps, **settings)


def _sharded_like(parameter: Any, whole: torch.Tensor) -> torch.Tensor:
    if not hasattr(parameter, "placements"):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.contiguous(), parameter.device_mesh, parameter.placements, src_data_rank=None)
