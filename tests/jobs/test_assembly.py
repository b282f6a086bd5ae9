import re
import sys

import pytest

from cerebro.data import CSV, Delta, Images
from cerebro.errors import ConfigError
from cerebro.jobs import assembly
from cerebro.jobs.builders import load_builder
from cerebro.jobs.spaces import make_space
from cerebro.space.tree import Space
from cerebro.tune.search import get_definition
from cerebro.usercode.tracebacks import condensed
from tests.linear import linear

JOB = """
name = "café"
estimator = "model.py:build"
store = "experiments"

[data]
path = "train.csv"
features = ["a", "b"]
labels = "y"

[search]
method = "random"
models = 8
epochs = 5

[space]
lr = { loguniform = [1e-4, 1e-1] }
width = [32, 64]

[backend]
workers = 2
"""


@pytest.fixture
def search_of(tmp_path):
    def search_of(content):
        file = tmp_path / "job.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        job = assembly.read_job(file)
        return assembly.make_search(job, tmp_path, linear, assembly.stand_in(job), 0)

    return search_of


@pytest.mark.parametrize(
    ("keys", "kind", "options", "held_outs_options"),
    [
        ("sep = '\\t'\nnames = ['y']", CSV, *[{"sep": "\t", "names": ["y"]}] * 2),
        ('format = "images"', Images, {}, {}),
        ('format = "delta"\ntimestamp = 2026-03-01', Delta, {"timestamp": "2026-03-01T00:00Z"}, {}),
    ],
)
def test_keys_describe_the_table(tmp_path, keys, kind, options, held_outs_options):
    file = tmp_path / "job.toml"
    file.write_text(JOB.replace("[search]", f'{keys}\nvalidation_data = "val"\n[search]'))
    assert assembly.make_tables(assembly.read_job(file), tmp_path) == (
        kind(f"{tmp_path}/train.csv", **options),
        kind(f"{tmp_path}/val", **held_outs_options),
    )


def test_a_job_that_is_not_in_unicode_is_refused(search_of):
    with pytest.raises(ConfigError, match="is not in UTF-8"):
        search_of(JOB.encode("cp1252"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_becomes_its_search_with_paths_relative_to_the_file(search_of, tmp_path, encoding):
    search = search_of(JOB.replace("\n", "\r\n").encode(encoding))
    request = get_definition(search).request
    assert (type(search).__name__, get_definition(search).name) == ("RandomSearch", "café")
    assert (get_definition(search).store.prefix_path, request.engine.plan().workers) == (
        f"{tmp_path}/experiments",
        2,
    )
    assert (request.requirements.features, request.requirements.labels) == (("a", "b"), ("y",))
    assert (request.space.dimensions["lr"].low, request.limits.num_models) == (1e-4, 8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epoch", 'Unknown key "search.epoch". Did you mean "epochs"'),
        ("epochs", "num_epochs", 'key "search.num_epochs". Write "search.epochs"'),
        ("[backend]", "[bakend]", 'Unknown key "bakend". Did you mean "backend"'),
        ("workers = 2", "seed = 2", r'"backend.seed". It belongs under \[search\]'),
        ("workers = 2", 'store = "s"', "It belongs at the top"),
        ('store = "experiments"', "", 'The key "store" is missing'),
        ('"experiments"', '""', '"store" must have at least 1 character'),
        ("[search]", 'sep = ";"\nversion = 1\n[search]', '"data.version" is only for the format'),
        ("[search]", 'encoding = "klingon"\n[search]', "encoding must name an encoding"),
        ('path = "train.csv"', 'sep = ";"', '"data.sep" needs "data.path"'),
        ('"train.csv"', '""', '"data.path" must have at least 1 character'),
        ("workers = 2", 'kind = "spark"\nmaster = ""', '"backend.master" must have at least 1'),
        ("epochs = 5", 'epochs = "5"', "\"search.epochs\" must be a valid integer; got '5'"),
        ("epochs = 5", "epochs = 0", '"search.epochs" must be greater than or equal to 1'),
        ('["a", "b"]', "[1]", '"data.features" must be a valid string; got 1'),
        ('"random"', '"bayes"', "must be 'grid', 'random'"),
        ('"random"', '"grid"', '"search.models" does not apply to a grid'),
        ("models = 8", "", '"search.models" is missing'),
        ("models = 8", "models = 8\nbrackets = 2", '"search.brackets" does not apply'),
        ("workers = 2", 'master = "yarn"', 'only for kind = "spark"'),
        ("workers = 2", 'kind = "dask"\nmaster = "yarn"', '"backend.master" is only for kind'),
        ("workers = 2", 'kind = "spark"\naddress = "a:1"', 'only for kind = "dask", .* is "spark"'),
        ("workers = 2", 'nics = ["lo"]', 'only for kind = "spark" or "dask"'),
        ("workers = 2", "prefetch = -1", "prefetch must be an integer"),
        ('path = "train.csv"', "validation = 0.2", '"data.validation" needs "data.path"'),
        ("loguniform", "logunifrom", '"space.lr" must have .* Did you mean "loguniform"'),
        ("[1e-4, 1e-1]", "[-4, -1]", "bounds themselves, above 0, and not exponents"),
        ("[1e-4, 1e-1]", "[1e-4]", r"must be \[low, high\]"),
        ("[1e-4, 1e-1]", "[1, 0.1]", '"space.lr": hp_loguniform'),
        ("[32, 64]", "[]", "at least one option"),
        ("models = 8", "models = ", r"not valid TOML: .*line 13"),
    ],
)
def test_a_mistake_is_named(search_of, old, new, message):
    with pytest.raises(ConfigError, match=message):
        search_of(JOB.replace(old, new))


def test_a_space_may_branch_and_hold_constants():
    table = {
        "opt": [{"name": "adam"}, {"name": "sgd", "m": [0, 0.9]}],
        "sizes": {"constant": [1, 2]},
    }
    space = Space(make_space(table))
    options = [{"name": "adam"}, {"name": "sgd", "m": 0}, {"name": "sgd", "m": 0.9}]
    assert list(map(space.params, space.grid())) == [{"opt": o, "sizes": [1, 2]} for o in options]


@pytest.mark.parametrize(
    ("reference", "source", "message"),
    [
        ("own.py", "", 'must be like "model.py:build"'),
        ("other.py:build", "", "other.py does not exist"),
        ("own.py:biuld", "def build(params): ...", 'no function "biuld". Did you mean "build"'),
        ("own.py:build", "import absent", "own.py, line 1: import absent\nModuleNotFoundError"),
        ("own.py:build", "\ndef build(:", "own.py, line 2: def build.:\nSyntaxError"),
        ("own.py:build", "raise SystemExit(0)", "line 1: raise SystemExit"),
        ("absent.module:build", "", "No module named 'absent'"),
    ],
)
def test_a_builder_that_cannot_be_loaded_gets_no_traceback(
    tmp_path, monkeypatch, reference, source, message
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text(source)
    with pytest.raises(ConfigError) as refusal:
        load_builder(reference, tmp_path)
    assert re.search(message, condensed(str(refusal.value)))
    assert "Traceback" not in condensed(str(refusal.value))


def test_a_job_that_would_leave_spark_submits_executors_idle_is_warned_of(search_of, monkeypatch):
    monkeypatch.setenv("PYSPARK_GATEWAY_PORT", "1")
    with pytest.warns(UserWarning, match='kind = "local" uses no executors'):
        search_of(JOB)


@pytest.mark.parametrize(
    ("table", "line", "message"),
    [
        ("data", "validation = { k = 3, fraction = 0.2 }", 'either "fraction"'),
        (
            "data",
            'validation = { k = 3, grup = "a" }',
            r'"data.validation.grup". Did you mean "group"',
        ),
        ("data", 'validation = { k = "3" }', '"data.validation.k" must be a valid integer'),
        ("data", 'validation = 0.2\nvalidation_data = "b.csv"', "Remove one"),
        ("search", 'scorer = "model.py:f1"', 'needs "search.mode"'),
        ("search", 'predict = "model.py:say"', 'needs "search.scorer"'),
    ],
)
def test_mistakes_in_splits_and_scorers_name_their_keys(search_of, table, line, message):
    with pytest.raises(ConfigError, match=message):
        search_of(JOB.replace(f"[{table}]", f"[{table}]\n{line}"))
