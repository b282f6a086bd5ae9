"""Searches on map-style data sets, which the workers read by index."""

import os

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from cerebro.errors import ConfigError, DataError
from cerebro.space.dimensions import hp_choice
from cerebro.torch import Estimator
from cerebro.tune import GridSearch, Holdout, KFold, load_result
from tests.torch.plain import stateful

X = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long() + (X[:, 1] > 0).long()


class Noisy(Dataset):
    """It draws for each item, and notes in a file for each process which it was asked for."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        with (self.folder / str(os.getpid())).open("a") as log:
            log.write(f"{index} ")
        return X[index] + 0.1 * torch.randn(4), int(Y[index])


class Saved:
    """No subclass of Dataset, and with items that are dicts."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return {"x": torch.load(self.paths[index]), "label": Y[index]}


class Pair(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


def classifier(params, model=None, **options):
    model = model or nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 3))
    optimizer = torch.optim.Adam(model.parameters(), params.get("lr", 0.1))
    options = {"loss": nn.CrossEntropyLoss(), "metrics": ["accuracy"], "batch_size": 8} | options
    return Estimator(model=model, optimizer=optimizer, **options)


def grid(backend, store, builder=classifier, space=None, epochs=1, **options):
    return GridSearch(backend, store, builder, space or {}, epochs, verbose=0, **options)


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_hops_equal_a_plain_loop_that_augments_in_every_epoch(backend, store, tmp_path):
    def build(params):
        torch.manual_seed(3)
        return classifier(params)

    data, held_out = Noisy(tmp_path), TensorDataset(X[:1], Y[:1])
    result = grid(backend, store, build, epochs=2, shuffle="never").fit(data, held_out)
    assert not (tmp_path / str(os.getpid())).exists()
    plain = build({})
    for _ in range(2):
        for x, y in DataLoader(data, 8, generator=torch.Generator()):
            plain.loss(plain.model(x), y).backward()
            plain.optimizer.step()
            plain.optimizer.zero_grad()
    assert_same(result.torch(), plain.model)
    assert_same(result.replay(0), plain.model)
    assert result.best_trial.val_rows == 1


def test_a_result_predicts_scores_and_refits_on_data_sets(backend, store):
    data, space = Subset(TensorDataset(X, Y), range(40)), {"lr": hp_choice([0.1, 0.001])}
    result = grid(backend, store, space=space, name="s", evaluation_metric="accuracy").fit(data)
    assert result.comparable
    assert result.best_trial.val_rows == 10
    assert result.classes == [0, 1, 2]
    logits = result.torch()(X).detach()
    for rows in (TensorDataset(X, Y), TensorDataset(X)):
        predicted = result.transform(rows)
        torch.testing.assert_close(torch.tensor(predicted["label__output"].to_pylist()), logits)
        assert predicted["label__class"].to_pylist() == logits.argmax(1).tolist()
    scores = result.evaluate(TensorDataset(X, Y)).set_index("metric")["value"]
    assert scores["loss"] == pytest.approx(float(nn.functional.cross_entropy(logits, Y)))
    gap = result.trials[0].score - result.trials[1].score
    assert result.compare(0, 1).difference == pytest.approx(gap)
    assert len(result.refit(TensorDataset(X, Y), verbose=0).transform(data)) == 40
    with pytest.raises(ConfigError, match="trained on a data set"):
        result.export("best.pt2")
    with pytest.raises(ConfigError, match="needs the search's data set"):
        load_result(store, "s", classifier).replay(0)
    other = load_result(
        store, "s", lambda p: classifier(p, nn.Sequential(nn.Tanh(), nn.Linear(4, 3)))
    )
    with pytest.raises(ConfigError, match="does not give the outputs"):
        other.torch()


def test_folds_and_several_inputs(backend, store):
    data = TensorDataset(X[:, :1], X[:, 1:], Y)
    search = grid(backend, store, lambda p: classifier(p, Pair(4, 3)), validation=KFold(3))
    result = search.fit(data)
    assert len(result.best_trial.fold_scores) == 3
    found = torch.tensor(result.transform(data)["label__output"].to_pylist())
    torch.testing.assert_close(found, result.torch()(X[:, :1], X[:, 1:]))


def test_a_collate_fn_gets_the_list_of_items(backend, store):
    def collate(items):
        rows = [torch.tensor(item["ids"]) for item in items]
        padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input": padded, "labels": torch.tensor([item.get("y", 0) for item in items])}

    def build(params):
        return classifier(params, nn.EmbeddingBag(9, 3, padding_idx=0), collate_fn=collate)

    rows = [{"ids": [1 + n % 8] * (1 + n % 5), "y": n % 3} for n in range(24)]
    result = grid(backend, store, build).fit(Subset(rows, range(24)))
    found = result.transform(pd.DataFrame(rows).drop(columns="y"))
    expected = result.torch()(collate(rows)["input"]).argmax(1)
    assert found["label__class"].tolist() == expected.tolist()


def test_a_model_of_dicts_takes_a_file_with_other_columns_too(backend, store, tmp_path):
    rows = [
        {"left": x[:1], "right": x[1:], "label": y}
        for x, y in zip(X.tolist(), Y.tolist(), strict=True)
    ]
    result = grid(backend, store, lambda p: classifier(p, Pair(4, 3))).fit(rows)
    path, logits = tmp_path / "rows.jsonl", result.torch()(X[:, :1], X[:, 1:]).detach()
    pd.DataFrame(rows).assign(note=None).to_json(path, orient="records", lines=True)
    found = result.transform(path)
    assert found.column_names[:4] == ["left", "right", "label", "note"]
    torch.testing.assert_close(torch.tensor(found["label__output"].to_pylist()), logits)
    loss = result.evaluate(path).set_index("metric")["value"]["loss"]
    assert loss == pytest.approx(float(nn.functional.cross_entropy(logits, Y)))
    with pytest.raises(DataError, match='no key "right"'):
        result.transform(pd.DataFrame(rows).drop(columns="right"))


def test_a_changed_data_set_does_not_resume(backend, store, tmp_path):
    paths = [tmp_path / f"{n}.pt" for n in range(len(X))]
    for row, path in zip(X, paths, strict=True):
        torch.save(row.clone(), path)
    first = grid(backend, store, name="s").fit(Saved(paths))
    again = grid(backend, store, epochs=2, name="s").fit(Saved(paths))
    assert again.get_history()["val_loss"][:-1] == first.get_history()["val_loss"]
    with pytest.raises(ConfigError, match="differs from it in the data"):
        grid(backend, store, epochs=2, name="s").fit(Saved(paths[::-1]))
    torch.save(X[0].clone(), paths[2])  # which is not among the items that are read to compare
    with pytest.raises(ConfigError, match="files that it reads"):
        grid(backend, store, epochs=2, name="s").fit(Saved(paths))


class Stream(IterableDataset):
    def __iter__(self):
        yield from zip(X, Y, strict=True)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Stream(), {}, "map-style Dataset"),
        (DataLoader(TensorDataset(X, Y)), {}, "loader.dataset"),
        (TensorDataset(X[:0], Y[:0]), {}, "is empty"),
        (TensorDataset(X, Y), {"validation": Holdout(0.2, stratify="label")}, "split it yourself"),
        (TensorDataset(X, Y, Y), {}, "A batch has 3 parts"),
        (Subset([{"x": X[0], "y": 0}] * 9, range(9)), {}, "label_columns"),
        (Subset([(X[0, :n], 0) for n in range(4)], range(4)), {}, "collate_fn"),
        (None, {}, "given no data"),
    ],
)
def test_mistakes_are_named(backend, store, data, options, message):
    with pytest.raises((ConfigError, DataError), match=message):
        grid(backend, store, **options).fit(data)


class Bringing(Estimator):
    """Stands in for a Trainer, which has data sets of its own."""

    def _own_datasets(self):
        return self.datasets


def bringing(train, val=None):
    estimator = Bringing(**vars(stateful({}, metrics=None)))
    estimator.datasets = train, val
    return estimator


def test_trials_read_their_own_data_sets_whatever_their_lengths(backend, store):
    def build(params):
        rows = list(zip(X, (Y > 0).float(), strict=True))
        return bringing(rows[: params["rows"]])

    result = grid(backend, store, build, {"rows": hp_choice([16, 48])}).start().result()
    assert [trial.val_rows for trial in result.trials] == [4, 12]
    assert not result.comparable
    assert_same(result.replay(1), result.trials[1].torch())


def test_scores_on_other_rows_with_as_many_of_each_label_are_not_compared(backend, store):
    def build(params):
        rows = [(x, float(n % 2)) for n, x in enumerate(X)]
        return bringing(rows[:16], rows[16 + params["shift"] :][:8])

    space = {"shift": hp_choice([0, 1]), "lr": hp_choice([1, 2])}
    result = grid(backend, store, build, space, shuffle=False).fit()
    sets = {(trial.params["shift"], trial.row_set) for trial in result.trials}
    assert len(sets) == len(result.best_trials) == 2
    with pytest.raises(ConfigError, match="Leave out one"):
        grid(backend, store, build, {"shift": 0}, validation=0.1).fit()


def test_own_data_sets_that_differ_between_workers_are_refused(backend, store):
    def build(params):
        return bringing([(x + os.getpid(), 1.0) for x in X])

    with pytest.raises(ConfigError, match="disagree on which row is which"):
        grid(backend, store, build).fit()
