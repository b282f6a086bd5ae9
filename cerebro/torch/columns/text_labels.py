"""Whether a `collate_fn` gets text labels as class numbers, or as the text itself."""

from dataclasses import replace

from torch import nn

from cerebro.layout import Column, Layout
from cerebro.torch.estimator import Estimator


def release_free_text(estimator: Estimator, layout: Layout, labels: list[str]) -> Layout:
    """Gives the layout in which those of the labels that are free text have no classes.

    Text is free if a language model is to write it, or if its values seldom repeat. Weights for
    classes declare that it is not.
    """
    columns = dict(layout.columns)
    for column in map(columns.__getitem__, labels):
        has_text_classes = column.is_text and column.classes and not estimator.class_weight
        if has_text_classes and (column.free_text or _writes_text(estimator.model, column)):
            columns[column.name] = replace(column, classes=None)
    return replace(layout, columns=columns)


def _writes_text(model: nn.Module, label: Column) -> bool:
    """Whether the model generates, or else ends in an output for each token that it embeds."""
    if hasattr(model, "can_generate"):  # as Hugging Face's have
        return bool(model.can_generate())
    tokens = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    units = [each.out_features for each in model.modules() if isinstance(each, nn.Linear)]
    if not (tokens and units) or units[-1] in (1, len(label.classes or ())):
        return False
    return bool(units[-1] == max(tokens))
