"""Attention among packed tokens, with the dropout masks of the padded batch."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from cerebro.torch.packing.draws import draw_mask
from cerebro.torch.packing.tokens import NeedsPadding, Places, Tokens, read_autocast

_PIECE_PAIRS = 1500  # of a query and a key, which take as long as it takes to start a piece


def attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Do what `scaled_dot_product_attention` does, if the mask hides all the padding."""
    q, k, v = map(_as_tokens, (query, key, value))
    if not torch.equal(k.places.real, v.places.real) or q.places.rows != k.places.rows:
        raise NeedsPadding
    plan = _find_plan(q.places, k.places, attn_mask, is_causal)
    result = _attend_in_pieces((q, k, v), plan, attn_mask, dropout_p, is_causal, options)
    return result if type(query) is Tokens else result.pad()


def _as_tokens(value: Any) -> Tokens:
    if value.ndim != 4 or getattr(value, "axis", 2) != 2:
        raise NeedsPadding
    if type(value) is Tokens:
        return value
    real = torch.ones(value.shape[0], value.shape[2], dtype=torch.bool)
    return Tokens.pack(Places(real), 2, value)


class _Piece(NamedTuple):
    """Rows of like length, and the steps within which their queries and their keys lie."""

    rows: Any
    queries: slice
    keys: slice

    def cut(self, pairs: Any) -> Any:
        """Cut its part out of a tensor that broadcasts to (rows, heads, queries, keys)."""
        pairs = pairs[(None,) * (4 - pairs.ndim)]
        pairs = pairs[:, :, self.queries] if pairs.shape[2] > 1 else pairs
        pairs = pairs[..., self.keys] if pairs.shape[3] > 1 else pairs
        return pairs.index_select(0, self.rows) if len(pairs) > 1 else pairs


class _Plan:
    """How a batch is cut into pieces, which lie end to end, each with a little padding.

    Attributes:
        queries: For each piece, the token that fills each of its slots. `keys` are likewise.
        slots: Where each token's output is, among those of all pieces.
        mask: The last mask that was seen to hide the padding.
    """

    def __init__(self, queries: Places, keys: Places) -> None:
        self.mask: Any = self
        self.pieces = _cut_rows(queries.real, keys.real)
        own = [queries.numbers[piece.rows, piece.queries].flatten() for piece in self.pieces]
        other = [keys.numbers[piece.rows, piece.keys].flatten() for piece in self.pieces]
        self.queries = torch.cat(own).clamp(min=0), list(map(len, own))
        self.keys = torch.cat(other).clamp(min=0), list(map(len, other))
        self.slots = torch.cat(own).argsort()[-len(queries.positions) :]


def _find_plan(queries: Places, keys: Places, mask: Any, is_causal: bool) -> _Plan:
    if (id(keys), is_causal) not in queries.plans:
        held = None if keys is queries else keys  # which keeps its id
        queries.plans[id(keys), is_causal] = _Plan(queries, keys), held
    plan: _Plan = queries.plans[id(keys), is_causal][0]
    if plan.mask is not mask:
        _check_mask(queries, keys, mask, is_causal)
        plan.mask = mask
    return plan


def _check_mask(queries: Places, keys: Places, mask: Any, is_causal: bool) -> None:
    """Refuse a mask by which a token sees padding. A finite one hides only beside an open key."""
    is_query, is_key = (queries.numbers >= 0)[:, None, :], (keys.numbers >= 0)[:, None, None, :]
    if mask is None:
        mask = torch.ones(queries.steps, keys.steps, dtype=torch.bool)
        mask = mask.tril() if is_causal else mask
    mask = mask.detach()[(None,) * (4 - mask.ndim)]
    if mask.dtype == torch.bool:
        sees_padding = (mask & ~is_key).any(-1)
    else:
        lowest = -1e4
        sees_padding = ((mask.amax(1, True) > lowest) & ~is_key).any(-1)
        sees_padding = sees_padding | (mask.amax(-1) <= lowest / 2)
    if (sees_padding & is_query).any():
        raise NeedsPadding("lets a token attend to padding")


def _cut_rows(queries: Any, keys: Any) -> list[_Piece]:
    """Take the rows from the longest down, and start a piece wherever that spares enough."""
    lengths = queries.sum(1) * keys.sum(1)
    order = lengths.argsort(descending=True, stable=True)
    pairs, starts = lengths[order].tolist(), [0]
    for place, count in enumerate(pairs):
        spared = (pairs[starts[-1]] - count) * (len(pairs) - place)
        if spared > _PIECE_PAIRS and count < 0.7 * pairs[starts[-1]]:
            starts.append(place)
    parts = order.tensor_split(starts[1:])
    return [_Piece(rows, _find_span(queries[rows]), _find_span(keys[rows])) for rows in parts]


def _find_span(real: Any) -> slice:
    steps = real.any(0).nonzero()[:, 0].tolist() or [0]
    return slice(steps[0], steps[-1] + 1)


def _attend_in_pieces(
    tokens: tuple[Tokens, ...], plan: _Plan, mask: Any, p: float, is_causal: bool, options: Any
) -> Tokens:
    q, k, _ = tokens
    orders = plan.queries, plan.keys, plan.keys
    parts = [
        each.list_all().index_select(0, numbers).split(sizes)
        for each, (numbers, sizes) in zip(tokens, orders, strict=True)
    ]
    noise = draw_mask((*q.shape[:3], k.shape[2]), p) if p else None
    if is_causal:
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
    outputs = []
    for piece, *flat in zip(plan.pieces, *parts, strict=True):
        arguments = [each.unflatten(0, (len(piece.rows), -1)).transpose(1, 2) for each in flat]
        arguments.append(None if mask is None else piece.cut(mask))
        if noise is None:
            output = functional.scaled_dot_product_attention(*arguments, **options)
        else:
            output = _attend_with_noise(*arguments, noise=piece.cut(noise) / (1 - p), **options)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    values = torch.cat(outputs).index_select(0, plan.slots)
    return Tokens.hold(q.places, 2, values.transpose(0, 1)[None])


def _attend_with_noise(
    *arguments: Any, noise: Any, scale: float | None = None, enable_gqa: bool = False
) -> Any:
    """Do as torch does under dropout on a CPU, which computes half precision in float32."""
    query, key, value, mask = arguments
    dtype = read_autocast() or query.dtype
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value = (each.to(dtype).to(wide) for each in (query, key, value))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    with torch.autocast("cpu", enabled=False):
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        lowest = torch.finfo(wide).min
        if mask is not None and mask.dtype == torch.bool:
            scores = scores + torch.zeros_like(mask, dtype=wide).masked_fill_(~mask, lowest)
            noise *= mask.any(-1, keepdim=True)  # a query that sees no key gives zeros
        elif mask is not None:
            scores = scores + mask.to(dtype).to(wide).clamp(min=lowest)
        return ((scores.softmax(-1) * noise) @ value).to(dtype)
