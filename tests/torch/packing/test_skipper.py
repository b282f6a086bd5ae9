"""A step without its padding has the plain step's loss, gradients and draws."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from cerebro.errors import ConfigError
from cerebro.torch.hugging_face.packing import savings
from cerebro.torch.packing import attention
from cerebro.torch.packing.skipper import Skipper, fill_uncounted
from tests.torch.plain import make_estimator

SIZES = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 16}
LENGTHS = torch.tensor([20, 3, 7, 2, 12, 3])
MASK = (torch.arange(24) < LENGTHS[:, None]).long()
IDS = torch.randint(3, 50, MASK.shape, generator=torch.Generator().manual_seed(0)) * MASK
CLASSES = torch.tensor([0, 1, 1, 0, 1, 0])
TOKENS = IDS.masked_fill(MASK == 0, -100)
OWN = {
    "gpt2": {},
    "distilbert": {"hidden_dim": 32},
    "t5": {"d_ff": 32, "d_kv": 4, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "llama": {"intermediate_size": 32, "num_key_value_heads": 2},
    "qwen3": {"intermediate_size": 32, "num_key_value_heads": 2, "attention_dropout": 0.1},
}


@pytest.fixture(autouse=True)
def packing_small_models(monkeypatch):
    monkeypatch.setattr(savings, "repays_packing", lambda *_: True)
    monkeypatch.setattr(attention, "_PIECE_PAIRS", 50)


def make(kind, head="", **options):
    torch.manual_seed(0)
    options = SIZES | OWN.get(kind, {"intermediate_size": 32}) | options
    config = hf.AutoConfig.for_model(kind, pad_token_id=0, **options)
    return getattr(hf, f"AutoModel{head}").from_config(config)


class Products(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), options=None):
        result = function(*args, **(options or {}))
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.size += result.numel()
        return result


def assert_skips(most, *args, **options):
    said, share = compare(*args, **options)
    assert not said
    assert share < most


def own_loss(model, inputs):
    return model(**inputs).loss


def compare(model, inputs, step=own_loss, training=True, tolerance=1e-5, fuse=True):
    """Takes a step both ways. Returns what was said, and the share of the arithmetic done."""
    said, found = [], []
    sharing = SimpleNamespace(settings=SimpleNamespace(fuse=fuse), say=said.append)
    for skips in (False, True):
        own = copy.deepcopy(model).train(training)
        skipper = Skipper(make_estimator(own, {}), sharing, keeps_outputs=not skips)
        torch.manual_seed(1)
        with Products() as counter, torch.set_grad_enabled(training):
            loss = skipper.run(lambda given, own=own: step(own, given), dict(inputs), training)
        if training:
            loss.backward()
        gradients = [each.grad.flatten() for each in own.parameters() if each.grad is not None]
        state = torch.cat(
            [*gradients, *(b.flatten().float() for b in own.buffers()), torch.ones(1)]
        )
        found.append((loss, state, torch.rand(3), counter.size))
        assert not any("forward" in vars(each) for each in own.modules())
    torch.testing.assert_close(found[1][:3], found[0][:3], atol=tolerance, rtol=tolerance)
    return " ".join(said), found[1][3] / found[0][3]


def batch(labels, left=False):
    inputs = {"input_ids": IDS, "attention_mask": MASK, "labels": labels}
    return {k: v.flip(1) if left and v.ndim == 2 else v for k, v in inputs.items()}


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    ("kind", "head", "labels"),
    [
        ("bert", "ForSequenceClassification", CLASSES),
        ("bert", "ForMaskedLM", TOKENS),
        ("roberta", "ForSequenceClassification", CLASSES),
        ("distilbert", "ForTokenClassification", TOKENS.clamp(max=1)),
        ("gpt2", "ForCausalLM", TOKENS),
        ("gpt2", "ForSequenceClassification", CLASSES),
        ("llama", "ForCausalLM", TOKENS),
        ("qwen3", "ForCausalLM", TOKENS),
    ],
)
def test_models_skip_their_padding(kind, head, labels, left):
    model = make(kind, head)
    for training in (True, False):
        assert_skips(0.7, model, batch(labels, left), training=training)


def test_a_decoder_with_no_mask_ends_at_its_last_label():
    inputs = batch(TOKENS.flip(0)[:, :21].contiguous())
    assert_skips(0.5, make("t5", "ForSeq2SeqLM"), inputs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("kind", "head"), [("gpt2", "ForCausalLM"), ("t5", "ForSeq2SeqLM")])
def test_adapters_skip_it_under_checkpoints(kind, head, reentrant):
    model = make(kind, head)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    options = {"lora_dropout": 0.2, "init_lora_weights": False, "fan_in_fan_out": kind == "gpt2"}
    assert_skips(0.5, peft.get_peft_model(model, peft.LoraConfig(**options)), batch(TOKENS))


def test_it_is_skipped_under_autocast():
    def step(model, inputs):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        return functional.cross_entropy(logits[:, :-1].float().transpose(1, 2), TOKENS[:, 1:])

    assert_skips(0.5, make("gpt2", "ForCausalLM"), batch(TOKENS), step, tolerance=2e-3)


class Encoder(nn.Module):
    def __init__(self, pool, **options):
        super().__init__()
        self.base, self.norm, self.pool = make("bert", **options), nn.BatchNorm1d(16), pool
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, mask):
        self.calls += 1
        return self.pool(self, self.base(ids, mask, output_hidden_states=True), mask[..., None])


def contrast(model, inputs):
    ids, mask = inputs.pop("input_ids"), inputs["attention_mask"]
    scores = model(ids, mask) @ model(ids.flip(0)[:, :20], mask.flip(0)[:, :20]).T
    return functional.cross_entropy(scores / 16, torch.arange(len(ids)))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, gradient: -gradient)


def keep(model, outputs, _):
    model.kept = outputs[0]
    return outputs[0][:, 0]


def without_gradient(model, outputs, _):
    return model.norm(outputs[0].detach().amax(1))


@pytest.mark.parametrize(
    "pool",
    [
        lambda _, out, mask: (out[0] * mask.expand_as(out[0]).float()).sum(1) / mask.sum(1),
        lambda _, out, mask: out[0].masked_fill(mask == 0, -9).amax(1),
        lambda model, out, _: model.norm(out.pooler_output),
        lambda _, out, __: torch.cat(out.hidden_states[-2:], -1)[:, 0, ::2],
    ],
)
def test_a_module_of_the_users_own_skips_it(pool):
    assert_skips(0.5, Encoder(pool), batch(CLASSES), contrast)


@pytest.mark.parametrize(
    ("pool", "reason"),
    [
        (lambda _, out, __: out[0].mean(1), "applies mean to padded positions"),
        (lambda _, out, __: out[0][:, -1], "applies __getitem__ to"),
        (lambda model, out, _: model.norm(out[0].transpose(1, 2))[..., 0], "applies batch_norm"),
        (lambda _, out, __: Reversal.apply(out[0])[:, 0], "to an autograd.Function"),
        (lambda _, out, __: checkpoint(torch.tanh, out[0], use_reentrant=False)[:, 0], "checkp"),
        (without_gradient, "applies amax"),
        (keep, "beyond its step"),
    ],
)
def test_code_that_reads_padding_gets_it_and_the_attempt_leaves_no_trace(pool, reason):
    said, _ = compare(Encoder(pool), batch(CLASSES), contrast, tolerance=0)
    assert said.startswith("In training, padding is computed")
    assert reason in said


def test_labels_on_padding_and_a_mixture_of_experts_get_it():
    assert "cross_entropy" in compare(make("gpt2", "ForCausalLM"), batch(IDS), tolerance=0)[0]
    options = {"num_key_value_heads": 2, "num_local_experts": 3, "output_router_logits": True}
    assert compare(make("mixtral", "ForCausalLM", **options), batch(TOKENS), tolerance=0)[0]


def test_a_batch_with_no_padding_may_be_read_in_any_way():
    inputs = {"input_ids": IDS, "attention_mask": torch.ones_like(MASK)}
    assert not compare(Encoder(lambda _, out, __: out[0].mean(1)), inputs, contrast)[0]


def test_outputs_have_zeros_only_where_no_label_counts():
    def step(labels):
        counted = labels != -100
        return lambda model, x: fill_uncounted(model(**x).logits, counted) * counted[..., None]

    model, inputs = make("bert", "ForTokenClassification"), batch(TOKENS.clamp(max=1))
    assert not compare(model, inputs, step(TOKENS), training=False)[0]
    assert "hands on its outputs" in compare(model, inputs, step(IDS), training=False)[0]


def test_without_fusing_the_step_is_the_plain_one():
    model = make("bert", "ForSequenceClassification")
    assert compare(model, batch(CLASSES), tolerance=0, fuse=False) == ("", 1)


def test_a_tensor_that_a_later_step_keeps_is_refused_by_name():
    model = make("bert")
    sharing, kept = SimpleNamespace(settings=SimpleNamespace(fuse=True), say=print), []
    skipper, inputs = Skipper(make_estimator(model, {}), sharing, False), (IDS, MASK)
    skipper.run(lambda given: model(*given)[0][:, 0], inputs, True)
    skipper.run(lambda given: kept.append(model(*given)[0]), inputs, True)
    with pytest.raises(ConfigError, match="fuse=False"):
        kept[0].mean()
