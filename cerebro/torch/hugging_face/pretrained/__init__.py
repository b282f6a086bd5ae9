"""Pretrained models: `from_pretrained` once on each worker, and `save_pretrained` from a store."""
