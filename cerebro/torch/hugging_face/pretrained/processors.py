"""Fetching the tokenizer of a model that was trained without showing one."""

from pathlib import Path

import transformers


def copy_processor(name: str, folder: Path) -> bool:
    """Saves the tokenizer or the processor of a model's name. Returns whether it has one."""
    try:
        processor = transformers.AutoProcessor.from_pretrained(name)
    except (OSError, ValueError, ImportError):
        return False
    if hasattr(processor, "get_vocab") and len(processor) <= len(processor.all_special_ids):
        return False  # transformers makes up an empty one where it finds no files
    processor.save_pretrained(folder)
    return True
