"""The private parts of transformers and TRL that packing replaces while a step runs."""

CHECKPOINT = "_gradient_checkpointing_func"
"""The attribute by which a layer makes its checkpoint."""

SCORES_ONLY_LABELS = "trl.trainer.utils", "_use_triton"
"""The function that TRL's fused head asks whether to skip the positions that have no label."""
