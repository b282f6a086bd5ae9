import keras
import numpy as np
import pytest

from cerebro.keras.stored.checking import answers_otherwise
from cerebro.models.check_rows import CheckRows

BFLOAT16_STEP = 2**-7


@pytest.mark.parametrize(
    ("dtype", "error", "refuted"),
    [
        ("float32", 0, False),
        ("float32", BFLOAT16_STEP, True),
        ("mixed_bfloat16", BFLOAT16_STEP, False),
        ("mixed_bfloat16", 0.1, True),
    ],
)
def test_an_answer_may_differ_only_by_the_rounding_of_the_models_type(dtype, error, refuted):
    model = keras.Sequential([keras.Input((1,)), keras.layers.ReLU(dtype=dtype)])
    rows = np.ones((2, 1), "float32")
    assert answers_otherwise(model, CheckRows([rows], [rows + error]), 0) is refuted
