"""Load an optimizer state whose groups went by each tensor's shape or name, and not by its role.

A state names its parameters only by their place in the groups. For most models the two ways give the same groups.
"""

import collections
import functools
from collections.abc import Collection
from pathlib import Path

import torch

from ...checkpointing.identity import has_group_rates
from ...compat.deepspeed import full_shape
from ...compat.optimizers import State, convert_on_load
from ...compat.pickles import only_data
from ...modeling.facts import head_matrix
from ..arguments import PretrainArguments

Groups = list[list[torch.Tensor]]
_BY_ROLE = "by_role"  # Marks today's groups where they differ, since their sizes may still be the same.


def groups_by_shape(model: torch.nn.Module, args: PretrainArguments) -> Groups:
    """Those that `make_optimizer` made."""
    embeddings = {name: one for name, one in model.named_modules() if isinstance(one, torch.nn.Embedding)}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    tables = {id(one) for module in [*embeddings.values(), head] if module is not None for one in module.parameters()}
    rates = {}
    if has_group_rates(args):
        rates[id(head.weight if head and hasattr(model, "lm_predictions") else head_matrix(model))] = "head"
        tokens = getattr(model, "get_input_embeddings", lambda: None)()
        for name, module in embeddings.items():
            if name.endswith(("embed_positions", "position_embeddings", "wpe")):
                rates[id(module.weight)] = "position"
            elif module.num_embeddings == getattr(tokens, "num_embeddings", None):
                rates[id(module.weight)] = "embedding"
    groups = collections.defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = rates.get(id(parameter), "")
            decayed = len(full_shape(parameter)) >= 2 and not name.endswith("bias") and not rate
            has_muon = args.optimizer == "muon" and parameter.ndim == 2 and id(parameter) not in tables
            groups[rate, decayed, has_muon].append(parameter)
    return [list(groups[key]) for key in sorted(groups)]


def groups_by_name(model: torch.nn.Module, decayed: Collection[str]) -> Groups:
    """Those that the stock Trainer makes."""
    trained = [(name in decayed, one) for name, one in model.named_parameters() if one.requires_grad]
    return [[one for decays, one in trained if decays == wanted] for wanted in (True, False)]


def accept_earlier_groups(
    optimizer: torch.optim.Optimizer,
    earlier: Groups,
    model: torch.nn.Module,
    args: PretrainArguments,
    checkpoint: Path | None,
) -> None:
    """Let a new `optimizer` load a state that has the `earlier` groups. Only DeepSpeed needs the `checkpoint`."""
    today = [[id(one) for one in group["params"]] for group in optimizer.param_groups]
    before = [[id(one) for one in group] for group in earlier]
    places = {key: place for place, key in enumerate(key for group in today for key in group)}
    if before == today or places.keys() != {key for group in before for key in group}:
        return
    if args.deepspeed_plugin is not None:
        if checkpoint is not None:
            _keep_flattened_groups(optimizer, model, args, checkpoint)
        return
    for _ in earlier[len(today) :]:  # A stored scheduler has a function for each group.
        optimizer.add_param_group(optimizer.param_groups[0] | {"params": []})
    for group in optimizer.param_groups:
        group[_BY_ROLE] = True
    earlier_places = [[places[key] for key in group] for group in before]
    convert_on_load(optimizer, functools.partial(_regrouped, optimizer, earlier_places))


def _regrouped(optimizer: torch.optim.Optimizer, earlier: list[list[int]], stored: State) -> State:
    """`earlier` has today's place of each parameter. Muon's momentum goes on from AdamW's, but not the reverse."""
    stored_groups = stored["param_groups"]
    if _BY_ROLE in stored_groups[0] or [len(group["params"]) for group in stored_groups] != list(map(len, earlier)):
        return stored
    groups = torch.optim.Optimizer.state_dict(optimizer)["param_groups"]
    has_muon = {place: bool(group.get("muon")) for group in groups for place in group["params"]}
    states = {}
    for group, places in zip(stored_groups, earlier, strict=True):
        for index, place in zip(group["params"], places, strict=True):
            state = stored["state"].get(index)
            if state and has_muon[place] == bool(group.get("muon")):
                states[place] = state
            elif state and has_muon[place]:
                states[place] = {"momentum": state["exp_avg"]}
    return {"state": states, "param_groups": groups}


def _keep_flattened_groups(
    optimizer: torch.optim.Optimizer, model: torch.nn.Module, args: PretrainArguments, checkpoint: Path
) -> None:
    """DeepSpeed stores each group as one flat tensor, cut among the ranks. So its members cannot change."""
    path = next(checkpoint.glob("global_step*/*model_states.pt"), None)
    if path is None:  # The check of the layout explains it.
        return
    with only_data(checkpoint, args):
        stored = torch.load(path, map_location="cpu", mmap=True, weights_only=not getattr(args, "trust_remote_code", 0))
    homes = {id(one): group for group in optimizer.param_groups for one in group["params"]}
    for group in optimizer.param_groups:
        group["params"] = []
    for names in stored["param_shapes"]:
        members = [model.get_parameter(name) for name in names]
        largest = max(members, key=lambda one: full_shape(one).numel())
        homes[id(largest)]["params"] += members
