"""Cerebro's stages under Spark's evaluators and its `CrossValidator`."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

from cerebro.errors import ConfigError
from cerebro.tune import GridSearch, KFold
from tests.linear import linear
from tests.models import features, make_table, search

pytestmark = pytest.mark.slow

TABLE = make_table()


@pytest.fixture
def frame(spark):
    wide = pd.DataFrame(features(TABLE), columns=[*"abcd"]).assign(label=TABLE["label"])
    return spark.createDataFrame(wide).coalesce(1)


def test_sparks_cross_validator_scores_a_pipeline_whose_folds_then_save_and_load(
    frame, numpy_backend, store, tmp_path
):
    assembler = VectorAssembler(outputCol="features")
    stage = GridSearch(
        numpy_backend, store, linear, {}, 3, validation=KFold(2), verbose=0
    ).to_spark()
    fitted = CrossValidator(
        estimator=Pipeline(stages=[assembler, stage.setPredictionCol("prediction")]),
        estimatorParamMaps=ParamGridBuilder().addGrid(assembler.inputCols, [[*"abcd"]]).build(),
        evaluator=MulticlassClassificationEvaluator(metricName="accuracy"),
        numFolds=2,
        seed=0,
    ).fit(frame)
    assert fitted.avgMetrics[0] > 0.75

    expected = fitted.bestModel.stages[-1].result.transform(TABLE)
    fitted.bestModel.save(str(tmp_path / "pipeline"))
    store.delete(store.prefix_path)
    found = PipelineModel.load(str(tmp_path / "pipeline")).transform(frame).drop("features")
    assert found.dtypes[-3:] == [
        ("label__output", "double"),
        ("label__class", "bigint"),
        ("prediction", "double"),
    ]
    rows = found.toPandas()
    np.testing.assert_allclose(rows["label__output"], expected["label__output"], rtol=1e-5)
    assert rows["prediction"].tolist() == expected["label__class"].tolist()


def test_a_prediction_column_is_refused_for_text_and_over_another(frame, numpy_backend, store):
    table = TABLE.assign(label=np.where(TABLE["label"], "yes", "no"))
    stage = search(numpy_backend, store, linear, epochs=1, data=table).to_spark()
    rows = VectorAssembler(inputCols=[*"abcd"], outputCol="features").transform(frame)
    assert stage.transform(rows).columns == [*rows.columns, "label__output", "label__class"]
    with pytest.raises(ConfigError, match="Put a StringIndexer before the search"):
        stage.transform(rows, {stage.predictionCol: "prediction"})
    with pytest.raises(ConfigError, match="that column exists"):
        stage.setPredictionCol("label").transform(rows)
