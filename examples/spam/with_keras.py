"""Spam or not? Keras's TextVectorization splits the words, inside the model. It needs no Java.

    python examples/spam/with_keras.py SMSSpamCollection

search.py has the search, and says where the data comes from.
"""

import argparse
import csv
import zlib
from pathlib import Path

import pandas as pd
from search import classifier, search

from cerebro.backend import LocalBackend


def build(params, summary):
    import keras

    words = summary["text"].words[:5000]
    lookup = keras.layers.TextVectorization(vocabulary=words, output_sequence_length=50)
    return classifier(params, keras.Input((1,), dtype="string"), lookup)


parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("file", type=Path)
file = parser.parse_args().file
if not file.is_file():
    parser.error(f"{file} is not a file")
messages = pd.read_csv(file, sep="\t", names=["label", "text"], quoting=csv.QUOTE_NONE)
# Many messages repeat. Splitting by their text keeps all copies on one side.
held_out = messages["text"].map(lambda text: zlib.crc32(text.encode()) % 5 == 0)

result = search(LocalBackend(2), build, "text").fit(messages[~held_out])
scored = result.transform(messages[held_out])
accuracy = (scored["label__class"] == scored["label"]).mean()
print(f"Accuracy on {len(scored):,} held-out messages: {accuracy:.1%}")
