"""A worker reads a base once, and each later build is as if it had read it."""

import gc
import json
import threading
import weakref
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers
from huggingface_hub import HfApi

from cerebro.torch import internals
from cerebro.torch.hugging_face.pretrained.loading import Bases
from cerebro.training.builds.inventory import Walk
from tests.torch.hugging_face.pretrained.bases import quantize

LOADINGS = {
    "as it is": {},
    "converted": {"dtype": torch.bfloat16},
    "4 bits": {"quantization_config": quantize(4)},
    "8 bits": {"quantization_config": quantize(8)},
}


def load(base, seed=0, **options):
    torch.manual_seed(seed)
    with internals.numbering_hooks_alike():
        return transformers.AutoModelForSequenceClassification.from_pretrained(base, **options)


def describe(model):
    walk = Walk()
    walk.visit("", model)
    return walk.items, model(torch.tensor([[2, 3, 4]])).logits.tolist()


@pytest.mark.parametrize("options", LOADINGS.values(), ids=LOADINGS)
def test_a_later_load_reads_nothing_and_equals_a_plain_one(bert, options, monkeypatch):
    plain = describe(load(bert, 1, **options))
    with Bases().in_use():
        first = load(bert, **options)
        monkeypatch.delattr(transformers.modeling_utils, "safe_open")
        later = load(bert, 1, **options)
        weights = [model.bert.encoder.layer[0].output.dense.weight for model in (first, later)]
        assert internals.address(weights[0]) == internals.address(weights[1])
        weights[0].data.zero_()
        assert describe(later) == describe(load(bert, 1, **options)) == plain


def test_a_base_is_read_again_for_other_options_or_files_and_then_let_go(bert, tmp_path):
    load(bert).save_pretrained(tmp_path)
    with (bases := Bases()).in_use():
        model = load(tmp_path)
        first = weakref.ref(bases._latest)
        assert load(tmp_path, dtype=torch.float16).dtype == torch.float16
        model.classifier.bias.data.fill_(5)
        model.save_pretrained(tmp_path)
        assert load(tmp_path).classifier.bias.tolist() == [5, 5]
        del model
        gc.collect()
        assert first() is None


def test_the_hub_is_asked_once_unless_it_fails():
    statuses = [403, 200, 200]

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(statuses.pop(0))
            self.end_headers()
            self.wfile.write(json.dumps({"id": "a/b", "sha": str(len(statuses))}).encode())

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        api = HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        with Bases().in_use():
            with pytest.raises(OSError, match="403"):
                api.model_info("a/b")
            assert api.model_info("a/b").sha == api.model_info("a/b").sha == "1"
        assert api.model_info("a/b").sha == "0"
        server.shutdown()
