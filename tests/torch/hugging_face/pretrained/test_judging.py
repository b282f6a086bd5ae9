"""Judging a language model: by what it generates, and without holding its logits."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torchmetrics.classification import MulticlassAccuracy

from cerebro.errors import ConfigError
from cerebro.models import predictor
from cerebro.training.evaluation import samples
from cerebro.tune import Scorer, hp_choice
from tests.models import search
from tests.torch.hugging_face.pretrained import bases

pytestmark = pytest.mark.slow

TEXTS = bases.make_texts(24)


def fit(backend, store, build, data=TEXTS, space=None, **options):
    return search(backend, store, build, space, 2, data, feature_columns=["text"], **options)


def test_generating_scores_a_trial_and_leaves_no_trace_in_it(backend, store, gpt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt, padding_side="left")

    def generate(model, rows):
        assert not model.training
        assert not torch.is_grad_enabled()
        batch = tokenizer(rows["text"], padding=True, return_tensors="pt")
        return tokenizer.batch_decode(model.generate(**batch, do_sample=False)[:, -1:])

    def meddle(model, rows):
        words = generate(model, rows)
        if len(rows["text"]) < 4:  # a partition's only batch
            model.merge_adapter()
            model.transformer.wpe.weight.add_(torch.rand(16))
        return words

    def build(params):
        return bases.language_model(gpt, params)

    def match(labels, words):
        return np.mean(labels == words)

    plain = fit(backend, store, build, visit_order="fixed")
    with torch.no_grad():
        written = generate(plain.torch(), TEXTS.to_dict("list"))
    table = TEXTS.assign(label=[word if n % 3 else "other" for n, word in enumerate(written)])
    options = {"evaluation_metric": Scorer(match, "max", predict=meddle), "visit_order": "fixed"}
    result = fit(backend, store, build, table, **options)
    torch.testing.assert_close(result.state_dict(), plain.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        held_out = match(table["label"][18:], generate(result.torch(), table[18:].to_dict("list")))
        whole = match(table["label"], generate(result.torch(), table.to_dict("list")))
    assert result.best_score == held_out > 0
    assert result.evaluate(table).set_index("metric")["value"]["match"] == whole


@pytest.mark.parametrize("loss", ["model", "step"])
def test_evaluate_keeps_sums_for_each_row_in_place_of_logits(
    backend, store, gpt, loss, monkeypatch
):
    def step(model, inputs, labels):
        outputs = model(**inputs, labels=labels)
        return outputs.loss, outputs.logits, (labels[:, 1:] != -100).sum()

    def build(params):
        metrics = {"hits": "accuracy", "by_word": MulticlassAccuracy(bases.WORDS)}
        own = {"loss": None, "step_fn": step} if loss == "step" else {}
        return bases.language_model(gpt, params, lora=False, metrics=metrics, **own)

    result = fit(backend, store, build, space={"lr": hp_choice([0.03, 0.001])})
    monkeypatch.setattr(samples, "MOST_LOGITS", 1000)
    monkeypatch.delattr(samples, "joined")
    found, history = result.evaluate(TEXTS[18:]).set_index("metric"), result.get_history()
    expected = {name: history[f"val_{name}"][-1] for name in ("loss", "hits", "by_word")}
    assert found["value"].to_dict() == pytest.approx(expected, rel=1e-5)
    assert found["low"]["loss"] < found["value"]["loss"] < found["high"]["loss"]
    assert found["low"].isna().tolist() == [False, False, True]
    gap = result.compare(0, 1)
    assert gap.difference == pytest.approx(result.trials[0].score - result.trials[1].score, 1e-4)
    assert gap.low < gap.difference < gap.high
    monkeypatch.setattr(predictor, "_MOST_LOGITS", 1000)
    with pytest.raises(ConfigError, match=r"transform would hold a whole vocabulary's.*evaluate"):
        result.transform(TEXTS)


def test_rows_with_no_label_give_a_scorer_none_to_compare_with(backend, store, gpt):
    def judge(fn):
        scorer = Scorer(fn, "max", predict=lambda model, rows: rows["text"])
        build, table = partial(bases.language_model, gpt), TEXTS[["text"]]
        return fit(backend, store, build, table, evaluation_metric=scorer)

    assert judge(lambda _, texts: len(texts)).best_score == 6
    with pytest.raises(ConfigError, match="uses y_true, but the rows have no label"):
        judge(lambda labels, texts: np.mean(texts == labels))


def test_a_scorer_of_all_logits_is_refused_before_training(backend, store, gpt):
    def build(params):
        return bases.language_model(gpt, params, on_epoch_end=lambda *_: 1 / 0)

    table, scorer = bases.make_texts(4000), Scorer(lambda y, p: 0, "max")
    with pytest.raises(ConfigError, match=r"3,600 rows.*Give it a predict"):
        fit(backend, store, build, table, evaluation_metric=scorer, validation=0.9)
