"""Spam or not? Spark NLP tokenises and normalises, and the search is the pipeline's last stage.

    python3 -m venv .venv-nlp && source .venv-nlp/bin/activate  # it needs an older Spark
    pip install ".[keras,spark]" "pyspark==3.5.*" spark-nlp==5.5.3
    make .tools/spark-nlp/fetched  # three jars, by Maven
    spark-submit --jars "$(ls .tools/spark-nlp/*.jar | paste -sd,)" \\
        examples/spam/with_spark_nlp.py SMSSpamCollection

search.py has the search, and says where the data comes from.
"""

import argparse

from pyspark.ml import Pipeline
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from search import classifier, search
from sparknlp.annotator import Normalizer, Tokenizer
from sparknlp.base import DocumentAssembler, Finisher

from cerebro.backend import SparkBackend


def build(params, summary):
    import keras

    words = summary["words"]  # rows are padded with "" to the longest, which is `shape`
    lookup = keras.layers.StringLookup(vocabulary=words.vocabulary[:5000], mask_token="")
    return classifier(params, keras.Input(words.shape, dtype="string"), lookup)


parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("file")
file = parser.parse_args().file
spark = SparkSession.builder.appName("spam").getOrCreate()
spark.sparkContext.setLogLevel("ERROR")
messages = spark.read.csv(file, "label string, text string", sep="\t", quote="")
# Many messages repeat. Splitting by their text keeps all copies on one side.
held_out = F.crc32("text") % 5 == 0

pipeline = Pipeline(
    stages=[
        DocumentAssembler().setInputCol("text").setOutputCol("document"),
        Tokenizer().setInputCols("document").setOutputCol("tokens"),
        Normalizer().setInputCols("tokens").setOutputCol("normal").setLowercase(True),
        Finisher().setInputCols("normal").setOutputCols("words"),
        search(SparkBackend(spark, num_workers=2), build, "words").to_spark(),
    ]
)
scored = pipeline.fit(messages.where(~held_out)).transform(messages.where(held_out))
hit = (F.col("label__class") == F.col("label")).cast("int")
rows, accuracy = scored.select(F.count(hit), F.avg(hit)).first()
print(f"Accuracy on {rows:,} held-out messages: {accuracy:.1%}")
