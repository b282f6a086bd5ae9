import pytest

from cerebro.data.tensors.wiring import Port, fitted_shape, route, wire_input
from cerebro.errors import DataError
from cerebro.layout import Column

COLUMNS = {name: Column(name, "float64", (), 0.5, 300, False) for name in "abcd"}
PORTS = [Port("a", (1,)), Port("b", (1,))]


@pytest.mark.parametrize(
    ("selection", "ports", "expected"),
    [
        (("b", "a"), PORTS, [("a",), ("b",)]),
        (("d", "c"), PORTS, [("d",), ("c",)]),
        (("d", "a", "c"), PORTS[:1], [("d", "a", "c")]),
        ({"b": ("c", "d"), "a": ("b",)}, PORTS, [("b",), ("c", "d")]),
    ],
)
def test_columns_reach_ports(selection, ports, expected):
    assert route(selection, ports, COLUMNS, "input") == expected


@pytest.mark.parametrize("selection", [("b", "c"), ("a", "b", "c"), ("c",), {"a": ("a",), "z": ()}])
def test_anything_else_is_refused_showing_both_sides(selection):
    with pytest.raises(DataError, match=r'feature_columns has .* inputs "a" \(1,\), "b" \(1,\)'):
        route(selection, PORTS, COLUMNS, "input")


@pytest.mark.parametrize(
    ("have", "want", "expected"),
    [
        ((), (1,), (1,)),
        ((64,), (8, 8, 1), (8, 8, 1)),
        ((8, 8), (64,), (64,)),
        ((8, 8), (None, None, 1), (8, 8, 1)),
        ((12,), (None, 4), (3, 4)),
        ((3, 32, 32), (32, 32, 3), None),
        ((5,), (4,), None),
    ],
)
def test_rows_are_reshaped_only_where_their_order_is_certain(have, want, expected):
    assert fitted_shape(have, want) == expected


def test_fractions_are_not_cut_to_fit_an_integer_input():
    with pytest.raises(DataError, match='takes int32, which cannot hold column "a"'):
        wire_input(("a",), Port("in", (1,), "int32"), COLUMNS, strict=True)
