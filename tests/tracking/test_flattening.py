from cerebro.tracking.flattening import flat_params, scalars


def test_nested_parameters_and_lists_of_scores_are_flattened():
    assert flat_params({"a": {"b": {"c": 1}, "d": {}}, 2: [3]}) == {"a.b.c": 1, "a.d": {}, "2": [3]}
    assert scalars({"f1": [0.5, 1.0], "note": "text", "table": [[1.0]]}) == {"f1/0": 0.5, "f1/1": 1}
