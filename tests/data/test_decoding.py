from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from cerebro.data.decoding import decode
from cerebro.errors import DataError

VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([True, False]), [1, 0]),
        (pa.array([Decimal("1.25"), Decimal("-2")]), [1.25, -2]),
        (pa.array(np.array([0.5, 2], "float16")), [0.5, 2]),
        (pa.array([7, 7]).dictionary_encode(), [7, 7]),
        (pa.array([[0, 0], [1, 2], [3, 4]]).slice(1), [[1, 2], [3, 4]]),
        (pa.array([[0, 0], [1, 2]], pa.list_(pa.int8(), 2)).slice(1), [[1, 2]]),
        (pa.chunked_array([[[[1], [2]]], [[[3], [4]]]]), [[[1], [2]], [[3], [4]]]),
        (
            pa.array(
                [(0, 3, [0], [9]), (0, 3, [2], [5]), (1, None, None, [1, 2, 3]), (0, 3, [], [])],
                VECTOR,
            ).slice(1),
            [[0, 0, 5], [1, 2, 3], [0, 0, 0]],
        ),
    ],
)
def test_columns_become_arrays(column, expected):
    values, missing = decode("c", column)
    assert values.tolist() == expected
    assert not missing.any()


@pytest.mark.parametrize(
    "column",
    [
        pa.array([1, None, 2]),
        pa.array([True, None, True]),
        pa.array([1.0, float("nan"), 2.0]),
        pa.array([1.0, float("inf"), 2.0]),
        pa.array([[1, 2], None, [3, 4]]),
        pa.array([[1, 2], [None, 1], [3, 4]]),
        pa.array([(1, None, None, [1]), None, (0, 1, [], [])], VECTOR),
    ],
)
def test_missing_values_are_found_at_any_depth(column):
    assert decode("c", column)[1].tolist() == [False, True, False]


def test_other_types_are_refused_by_name():
    with pytest.raises(DataError, match='Column "c" has type timestamp'):
        decode("c", pa.array([0], pa.timestamp("s")))
