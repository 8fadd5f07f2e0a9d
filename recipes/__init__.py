"""Short scripts to run, copy and edit: `accelerate launch -m hf_pretrain.recipes.bart`."""
