"""`hf-pretrain export`: a model that is ready to serve, from any checkpoint."""
