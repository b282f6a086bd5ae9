"""Whether a `collate_fn` gets text labels as class numbers, or as the text itself."""

from dataclasses import replace

from torch import nn

from cerebro.layout import Column, Layout
from cerebro.torch.estimator import Estimator


def release_free_text(estimator: Estimator, layout: Layout, labels: list[str]) -> Layout:
    """Gives the layout in which those of the labels that are free text have no classes.

    Weights for classes declare that none is.
    """
    columns = dict(layout.columns)
    for column in map(columns.__getitem__, labels):
        has_text_classes = column.is_text and column.classes and not estimator.class_weight
        if has_text_classes and _is_free(column, estimator.model):
            columns[column.name] = replace(column, classes=None)
    return replace(layout, columns=columns)


def _is_free(label: Column, model: nn.Module) -> bool:
    """Whether a language model is to write the text, or it seldom repeats and has no units."""
    if hasattr(model, "can_generate") and model.can_generate():  # as Hugging Face's tell
        return True
    units = [each.out_features for each in model.modules() if isinstance(each, nn.Linear)][-1:]
    if units == [len(label.classes or ())]:
        return False
    tokens = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    return bool(label.free_text) or units == [max(tokens, default=0)]
