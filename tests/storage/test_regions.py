"""Which region's client reaches a bucket. A stand-in answers for S3, and no request is made."""

import pickle

import pytest
from pyarrow import fs

from cerebro.storage import Store
from cerebro.storage.store import opened


@pytest.mark.parametrize(
    ("options", "variable", "expected"),
    [
        ({}, None, ["of-own", "of-other"]),
        ({"region": "given"}, None, ["given", "of-other", "given"]),
        ({}, "of-the-machine", [None, "of-other", None]),
        ({"region": "given", "endpoint_override": "127.0.0.1:1"}, None, ["given"] * 3),
    ],
)
def test_each_bucket_is_reached_in_its_own_region(monkeypatch, options, variable, expected):
    def resolve(bucket):
        if bucket == "private":
            raise OSError("no answer")
        return f"of-{bucket}"

    monkeypatch.setattr(fs, "resolve_s3_region", resolve)
    monkeypatch.setattr(fs, "S3FileSystem", dict)
    for name in ("AWS_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv("AWS_REGION", variable)
    store = opened(Store("s3://own/experiments", **options))
    for bucket, region in zip(("own", "other", "private"), expected, strict=False):
        reader, path = store.reach(f"s3://{bucket}/table")
        assert reader.volume._connect(path).get("region") == region
        assert reader.find_options(path).get("region") == region
    assert not pickle.loads(pickle.dumps(store)).volume._clients
