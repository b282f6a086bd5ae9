"""`Holdout`, `KFold` and `validation_data`, from the table to each side's rows."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import model_selection

from cerebro.backend import LocalBackend
from cerebro.data.prepare.partitions import in_threads
from cerebro.data.splitting import allotting, rules
from cerebro.errors import ConfigError, DataError
from cerebro.storage import LocalStore
from cerebro.storage.store import opened
from cerebro.tune import GridSearch, Holdout, KFold
from cerebro.tune.search import get_definition
from tests.linear import linear
from tests.tables import partitions, rows_in


def table_of(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": np.arange(rows),
            "features": rng.normal(size=rows),
            "label": rng.choice(["a", "b", "rare"], rows, p=[0.7, 0.27, 0.03]),
            "patient": rng.integers(40, size=rows).astype(str),
            "day": pd.Timestamp("2026-01-01") + pd.to_timedelta(rng.permutation(rows), "h"),
        }
    )


@pytest.fixture
def sides(store):
    """For each fold, or for the one holdout: its training rows and its validation rows."""

    def sides(table, validation=0.25, workers=2, validation_data=None, **options):
        search = GridSearch(LocalBackend(), store, linear, {}, 1, validation=validation, **options)
        definition = get_definition(search)
        provider = definition.make_provider(table, validation_data)(definition.request)
        layout = provider.lay_out(workers)
        provider.close()
        folds = [layout.of_fold(n) for n in range(len(layout.folds or [None]))]
        return [(rows_in(store, each.train), rows_in(store, each.val)) for each in folds]

    return sides


def ids(rows):
    return sorted(rows["id"])


def test_a_stratified_holdout_has_scikit_learns_counts(sides):
    table = table_of()
    [(train, val)] = sides(table, Holdout(0.2, stratify="label"))
    _, theirs = model_selection.train_test_split(table, test_size=0.2, stratify=table["label"])
    assert Counter(val["label"]) == Counter(theirs["label"])
    assert sorted(ids(train) + ids(val)) == ids(table)


def test_a_class_of_two_rows_gets_onto_both_sides(sides):
    table = table_of().assign(label=["rare"] * 2 + ["common"] * 598)
    [(train, val)] = sides(table, Holdout(0.1, stratify="label"))
    assert (Counter(train["label"])["rare"], Counter(val["label"])["rare"]) == (1, 1)


@pytest.mark.parametrize("stratify", [None, "label"])
def test_folds_validate_on_each_row_once_in_scikit_learns_numbers(sides, stratify):
    table = table_of(603)
    folds = sides(table, KFold(5, stratify=stratify))
    assert sorted(i for _, val in folds for i in val["id"]) == ids(table)
    assert all(sorted(ids(train) + ids(val)) == ids(table) for train, val in folds)
    theirs = [
        table.iloc[v] for _, v in model_selection.StratifiedKFold(5).split(table, table.label)
    ]
    assert sorted(len(val) for _, val in folds) == sorted(map(len, theirs))
    for label in table["label"].unique() if stratify else ():
        counts = [
            sorted((v["label"] == label).sum() for v in vs)
            for vs in (theirs, [v for _, v in folds])
        ]
        assert counts[0] == counts[1]


@pytest.mark.parametrize("bits", [12, 4])
@pytest.mark.parametrize("splitter", [Holdout(0.25, group="patient"), KFold(4, group="patient")])
def test_no_group_is_on_both_sides(sides, splitter, bits, monkeypatch):
    monkeypatch.setattr(rules, "GROUP_BITS", bits)
    monkeypatch.setattr(rules, "_MERGED", 64 - bits)
    for train, val in sides(table_of(), splitter):
        assert not set(train["patient"]) & set(val["patient"])
        assert (len(train) + len(val), len(val)) == (600, pytest.approx(150, abs=30))


def test_stratified_groups_spread_a_rare_class_as_well_as_scikit_learn(sides):
    table = table_of(2000).assign(patient=lambda t: t["id"] // 20)
    table["label"] = np.where(table["patient"] % 10 == 0, "rare", "common")
    ours = [val for _, val in sides(table, KFold(5, stratify="label", group="patient"))]
    splits = model_selection.StratifiedGroupKFold(5).split(table, table["label"], table["patient"])
    assert [Counter(v["label"]) for v in ours] == [Counter(table["label"][v]) for _, v in splits]


def test_folds_by_time_are_those_of_time_series_split(sides):
    table = table_of(603).sort_values("day", ignore_index=True)
    theirs = model_selection.TimeSeriesSplit(4).split(table)
    assert [
        tuple(map(ids, fold)) for fold in sides(table.sample(frac=1), KFold(4, time="day"))
    ] == [(ids(table.iloc[train]), ids(table.iloc[val])) for train, val in theirs]


@pytest.mark.parametrize(
    "written",
    [
        lambda day: day,
        lambda day: day.dt.date,
        lambda day: day.dt.tz_localize("Asia/Tokyo"),
        lambda day: day.dt.dayofyear - 9.5,
        *(
            lambda day, form=form: day.dt.strftime(form)
            for form in (
                "%Y-%m-%d",
                "%Y/%m/%d %H:%M",
                "%d/%m/%Y",
                "%m/%d/%Y",
                "%d.%m.%Y",
                "%d %b %Y",
                "%m/%d/%y",
                "%d-%b-%y",
                "%m/%d/%Y %I:%M %p",
            )
        ),
    ],
)
def test_the_latest_days_are_held_out_whole_however_they_are_written(sides, written):
    table = table_of(24 * 40).assign(day=lambda t: t["day"].dt.floor("D"))
    [(_, val)] = sides(table.assign(day=written(table["day"])), Holdout(0.24, time="day"))
    assert ids(val) == ids(table[table["day"] >= "2026-01-31"])


@pytest.mark.parametrize("splitter", [KFold(3, stratify="label"), Holdout(0.3, group="patient")])
def test_a_split_follows_the_seed_and_not_the_workers(sides, splitter):
    def held_out(**options):
        return [ids(val) for _, val in sides(table_of(), splitter, **options)]

    assert held_out(workers=1) == held_out(workers=5) != held_out(workers=1, seed=1)


def test_folds_share_one_copy_and_each_row_stays_with_one_worker(store):
    table, search = (
        table_of(),
        GridSearch(LocalBackend(), store, linear, {}, 1, validation=KFold(5)),
    )
    definition = get_definition(search)
    layout = definition.make_provider(table)(definition.request).lay_out(3)
    files = [f"{store.absolute(layout.train.folder)}/{file}" for file in layout.train.files]
    assert sum(in_threads(lambda file: len(pd.read_parquet(file)), files)) == len(table)
    for fold in layout.folds:
        for number, whole in enumerate(layout.train.partitions):
            assert {*fold.train[number], *fold.val[number]} == set(whole)


def test_a_table_with_hardly_more_rows_than_folds_is_split(sides):
    assert [len(val) for _, val in sides(table_of(5), KFold(5), workers=4)] == [1] * 5


def test_validation_data_is_all_that_is_validated_on(sides):
    table = table_of()
    [(train, val)] = sides(table[:500], validation_data=table[500:].drop(columns="day"))
    assert (ids(train), ids(val)) == (ids(table[:500]), ids(table[500:]))
    with pytest.raises(DataError, match=r'In validation_data: .* no column "id"'):
        sides(table, validation_data=table.drop(columns="id"), feature_columns=["id"])
    with pytest.raises(ConfigError, match="Leave out one"):
        sides(table, KFold(3), validation_data=table)


def test_a_validation_file_has_text_where_the_training_table_has(sides, tmp_path):
    table = table_of()[["id", "label"]].assign(kids="1", season="2010-11", day="31.12.2026")
    table.loc[0, ["kids", "season"]] = "3+", "2012-13"
    paths = tmp_path / "a.csv", tmp_path / "b.csv"
    table[:500].to_csv(paths[0])
    table[500:].to_csv(paths[1])
    [(_, val)] = sides(paths[0], validation_data=paths[1], feature_columns=["kids"])
    assert [val[name][0] for name in ("kids", "season", "day")] == ["1", "2010-11", "2026-12-31"]


def test_prepared_data_takes_a_holdout_and_no_folds(tmp_path):
    store, table = LocalStore(tmp_path), table_of()
    assert LocalBackend(2).prepare_data(store, table, Holdout(0.2, time="day")) == (480, 120)
    train, val = (pd.concat(partitions(path)) for path in (store.train_path, store.val_path))
    assert train["day"].max() < val["day"].min()
    assert [f for f in opened(store).files(store.train_path) if "/" in f] == []
    with pytest.raises(ConfigError, match="Give the KFold to the search"):
        LocalBackend(2).prepare_data(store, table, KFold(3))
    with pytest.raises(ConfigError, match="split already"):
        GridSearch(LocalBackend(), store, linear, {}, 1, validation=KFold(3)).fit_on_prepared_data()


@pytest.mark.slow
@pytest.mark.parametrize("library", ["spark", "dask"])
def test_a_clusters_table_is_split_by_the_same_rules(sides, library, request):
    table = table_of()
    if library == "spark":
        frame = request.getfixturevalue("spark").createDataFrame(table).repartition(3)
    else:
        frame = pytest.importorskip("dask.dataframe").from_pandas(table, npartitions=3)
    [(_, val)] = sides(frame, Holdout(0.2, time="day"))
    assert ids(val) == ids(table.nlargest(120, "day"))
    folds = sides(frame, KFold(3, stratify="label", group="patient"))
    assert sorted(i for _, val in folds for i in val["id"]) == ids(table)
    assert not any(set(train["patient"]) & set(val["patient"]) for train, val in folds)
    [(train, val)] = sides(frame, validation_data=table[:50])
    assert (len(train), len(val)) == (600, 50)


@pytest.mark.parametrize(
    ("change", "splitter", "message"),
    [
        ({"patient": "one"}, KFold(3, group="patient"), "only 1 group, and KFold"),
        ({"patient": [None] + ["a", "b"] * 299 + ["c"]}, KFold(2, group="patient"), "no group"),
        ({"day": 1}, Holdout(0.2, time="day"), "only 1 distinct time"),
        ({"day": [np.nan, *range(599)]}, Holdout(0.2, time="day"), "no time"),
        ({"day": ["01/02/2026", "03/01/2026"] * 300}, Holdout(0.2, time="day"), "day or the month"),
        ({"day": ["soon", "later"] * 300}, Holdout(0.2, time="day"), "no one known form"),
        ({"day": True}, Holdout(0.2, time="day"), "dates, times or numbers"),
        ({}, Holdout(0.2, stratify="features"), "over 100 distinct"),
        ({}, Holdout(0.2, group="Patient"), 'Did you mean "patient"'),
    ],
)
def test_a_column_that_cannot_split_is_named(sides, change, splitter, message, monkeypatch):
    monkeypatch.setattr(rules, "MAX_STRATA", 100)
    with pytest.raises(DataError, match=message):
        sides(table_of().assign(**change), splitter)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Holdout(1), "below 1"),
        (lambda: KFold(1), "at least 2"),
        (lambda: KFold(3, stratify=pd.Series([1])), "name of a column"),
        (lambda: KFold(3, time="day", group="patient"), "cannot go with"),
    ],
)
def test_a_splitter_refuses_bad_arguments(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@given(
    st.dictionaries(st.tuples(st.integers(0, 30), st.integers(0, 3)), st.integers(1, 500)),
    st.lists(st.integers(1, 100), min_size=2, max_size=5),
)
def test_every_section_gets_a_group_if_there_are_enough(counts, sizes):
    counts |= {(100 + number, 0): 1 for number in range(len(sizes))}
    sections = allotting.sections_of_groups(counts, sizes, 0)
    assert sections.keys() == {group for group, _ in counts}
    assert set(sections.values()) == set(range(len(sizes)))


@given(st.lists(st.integers(0, 9), max_size=50), st.integers(2, 5))
def test_every_section_gets_a_time_if_there_are_enough(times, k):
    times = np.array([*times, *range(k + 1)])
    firsts = allotting.first_times(times, allotting.section_sizes(KFold(k, time="t"), len(times)))
    assert set(np.searchsorted(firsts, times, "right")) == set(range(k + 1))
