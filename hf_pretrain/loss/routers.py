"""The loss that keeps a mixture of experts from sending every token to the same few."""

import torch

from ..modeling.facts import bare_model, config_of


def router_coefficient(model: torch.nn.Module) -> float:
    """The weight that the model's config gives that loss. 0 if it has no routers.

    Published configs switch the loss off with `output_router_logits: false`, which suits inference only.
    """
    config = config_of(bare_model(model))
    text_config = config and config.get_text_config()
    if not hasattr(text_config, "output_router_logits"):
        return 0.0
    return float(getattr(text_config, "router_aux_loss_coef", None) or 0)
