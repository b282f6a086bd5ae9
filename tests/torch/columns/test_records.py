"""Records and free text reach a `collate_fn` as they are, and classes as their numbers."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from cerebro.errors import ConfigError, DataError
from cerebro.layout import Column, Layout
from cerebro.torch.columns.text_labels import release_free_text
from cerebro.tune import load_result
from tests.models import search
from tests.torch.plain import make_estimator


def chat(n):
    call = {"role": "assistant", "tool_calls": [{"id": n, "arguments": {f"k{n % 3}": n / 2}}]}
    return [{"role": "user", "content": "x" * n}, *[call] * (n % 2)]


CHATS = pd.DataFrame(
    {
        "n": range(24),
        "messages": map(chat, range(24)),
        "label": [{"sizes": [n + 1.0], "note": "é"} for n in range(24)],
    }
)


def count_letters(params):
    def collate(columns):
        assert columns["messages"] == [chat(n) for n in columns["n"].tolist()]
        letters = [[len(each.pop(0)["content"]) + 1.0] for each in columns["messages"]]
        return torch.tensor(letters), torch.tensor([each["sizes"] for each in columns["label"]])

    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return make_estimator(model, {"lr": 0.0}, loss=nn.MSELoss(), metrics=None, collate_fn=collate)


def test_records_are_trained_on_stored_predicted_and_evaluated(backend, store, tmp_path):
    options = {"feature_columns": ["n", "messages"], "name": "chats"}
    assert search(backend, store, count_letters, data=CHATS, **options).best_score == 0
    result = load_result(store.prefix_path, "chats", count_letters)
    scored = result.transform(CHATS.drop(columns="label"))
    np.testing.assert_allclose(scored["label__output"], np.arange(24) + 1)
    CHATS.to_json(tmp_path / "chats.jsonl", orient="records", lines=True)
    assert result.evaluate(tmp_path / "chats.jsonl")["value"][0] == 0

    changed = CHATS.assign(messages=[*CHATS["messages"][:-1], chat(1)])
    with pytest.raises(ConfigError, match="the data"):
        search(backend, store, count_letters, data=changed, **options)


def test_records_need_a_collate_fn(backend, store):
    def build(params):
        return make_estimator(nn.Linear(1, 1), params)

    with pytest.raises(DataError, match=r'"label" holds records.*in a collate_fn'):
        search(backend, store, build, data=CHATS, feature_columns="n")


def language_model():
    return nn.Sequential(nn.Embedding(128, 4), nn.Linear(4, 128))


def encode(texts):
    return torch.tensor([list(text.ljust(8).encode()) for text in texts])


@pytest.mark.parametrize("distinct", [2, 24])
def test_a_language_model_gets_its_labels_as_text(backend, store, distinct):
    def build(params):
        return make_estimator(
            language_model(),
            params,
            loss=lambda logits, ids: nn.functional.cross_entropy(logits.mT, ids),
            metrics=None,
            collate_fn=lambda columns: (encode(columns["features"]), encode(columns["label"])),
        )

    table = pd.DataFrame({"features": "ask", "label": [f"is {n % distinct}" for n in range(24)]})
    result = search(backend, store, build, epochs=1, data=table, validation=0.25)
    assert result.evaluate(table[18:])["value"][0] == pytest.approx(result.best_score)
    scored = result.transform(table[["features"]])
    assert list(scored) == ["features", "label__output"]


class Generating(nn.Linear):
    def can_generate(self):
        return True


@pytest.mark.parametrize(
    ("model", "free_text", "options", "is_class"),
    [
        (nn.Linear(4, 3), None, {}, True),
        (nn.Sequential(nn.Embedding(128, 4), nn.Linear(4, 16)), None, {}, True),
        (nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3)), None, {}, True),
        (nn.Linear(4, 3), True, {}, True),
        (nn.Linear(4, 8), True, {"class_weight": {"a": 2}}, True),
        (nn.Linear(4, 8), True, {}, False),
        (Generating(4, 3), None, {}, False),
        (language_model(), None, {}, False),
    ],
)
def test_text_labels_are_classes_unless_they_are_written_or_seldom_repeat(
    model, free_text, options, is_class
):
    label = Column("label", "str", (), 0, 0, False, classes=("a", "b", "c"), free_text=free_text)
    layout = Layout(None, None, (), ("label",), {"label": label})
    found = release_free_text(make_estimator(model, {}, **options), layout, ["label"])
    assert found.columns["label"].classes == (label.classes if is_class else None)
