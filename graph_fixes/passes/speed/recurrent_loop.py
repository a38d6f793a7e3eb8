"""Spells an LSTM, GRU or RNN out as a loop that does the least work in each step.

    y, (h, c) = nn.LSTM(60, 128, bidirectional=True)(x)

    before: LSTM
    after:  one MatMul for the inputs of all steps; then a Scan whose step is one batched MatMul
            for both directions, and the gates

TensorRT's own lowering launches twice as many kernels, and launches are what a step costs. In half
precision it also refuses rows with lengths of their own, whose ends it fills with a float32 zero.
This is one of the engine's passes, so the bundle's graph keeps its LSTM nodes.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from graph_fixes import query
from graph_fixes.build import END, Builder, Operand
from graph_fixes.passes.workarounds.short_chains import SHORT_SUM, behind_a_scan
from graph_fixes.quirks import Fault
from graph_fixes.rewrite import Replacement, Rewriter, rule

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_USUAL = {"layout": 0, "input_forget": 0, "linear_before_reset": 1}
# Sums read float32 weights, twice the bytes. They were timed at a hidden size of 128.
# The builder fuses short sums across steps, and then never ends.
_SUMMED = range(64, 129)
# Closes or opens a gate fully, whatever the state adds, and fits float16.
_SATURATING = 3e4


@rule("LSTM", "GRU", "RNN")
def recurrent_loop(node: gs.Node, edit: Rewriter) -> Replacement:
    return as_loop(node, edit) if edit.target.quirks.fuses_plain_forms else None


def as_loop(node: gs.Node, edit: Rewriter) -> Replacement:
    if not _is_plain(node):
        return None
    x, w, r = node.inputs[0], node.inputs[1].values, node.inputs[2].values
    backwards = _REVERSED[node.attrs.get("direction", "forward")]
    directions, width, hidden = r.shape
    bias = query.constant(query.operand(node, 3))
    bias = np.zeros((directions, 2 * width), r.dtype) if bias is None else bias
    input_bias, state_bias = bias[:, :width], bias[:, width:]
    if node.op != "GRU":
        input_bias = input_bias + state_bias

    length = _length(node, edit)
    shares = [
        edit.op("Add", edit.op("MatMul", x, w[d].T), input_bias[d]) for d in range(directions)
    ]
    # An LSTM that starts from zeros can wait through the padding, even where that comes first.
    waits = length is not None and node.op == "LSTM" and _is_zero(query.operand(node, 5))
    if waits:
        shares = [_holding(share, length, edit) for share in shares]
    end = None if waits else length
    shares = [
        edit.unsqueeze(_in_order(s, back, end, edit), 1)
        for s, back in zip(shares, backwards, strict=True)
    ]
    state_shape = edit.vector(directions, edit.size(x, 1), hidden)
    given = [query.operand(node, index) for index in ((5, 6) if node.op == "LSTM" else (5,))]
    states = [edit.full(state_shape, 0, x.dtype) if state is None else state for state in given]

    def variable(*shape: int | str | None) -> gs.Variable:
        return gs.Variable(edit.model.fresh_name("step"), x.dtype, list(shape))

    body = Builder(edit.model, node)
    old = [variable(directions, x.shape[1], hidden) for _ in states]
    own_share = variable(directions, x.shape[1], width)
    if node.op == "LSTM":
        new = _lstm_step(body, own_share, r, old)
    elif node.op == "GRU":
        new = _gru_step(body, own_share, _projected(body, old[0], r, state_bias[:, None]), old)
    else:
        new = [body.op(_activation(node), _projected(body, old[0], r, own_share))]
    if hidden <= SHORT_SUM and edit.target.quirks.has(Fault.DOUBLING_PRODUCTS):
        new[0] = behind_a_scan(new[0], body)
    results = [*new, body.op("Identity", new[0])]
    graph = gs.Graph(body.nodes, [*old, own_share], results, name=edit.model.fresh_name("loop"))

    joined = edit.op("Concat", *shares, axis=1)
    if end is not None and node.op == "LSTM":
        joined = _holding(joined, end, edit)
    *finals, steps = edit.ops("Scan", len(results), *states, joined, body=graph, num_scan_inputs=1)
    for tensor in finals:
        tensor.dtype, tensor.shape = x.dtype, list(old[0].shape)
    steps.dtype, steps.shape = x.dtype, [x.shape[0], *old[0].shape]
    parts = [
        _in_order(edit.slice(steps, 1, d, d + 1), back, end, edit)
        for d, back in enumerate(backwards)
    ]
    result = edit.op("Concat", *parts, axis=1)
    if length is None:
        return [result, *finals]
    ended, has_steps = _last_step(steps, length, edit), edit.op("Greater", length, 0)
    if waits:
        finals[0] = edit.op("Where", np.reshape(backwards, (-1, 1, 1)), finals[0], ended)
    else:
        finals[0], result = ended, edit.op("Where", _is_early(result, length, edit), result, 0)
    return [result, *(edit.op("Where", has_steps, state, 0) for state in finals)]


def _is_plain(node: gs.Node) -> bool:
    settings = {"linear_before_reset": int(node.op != "GRU"), **node.attrs}
    own = ["direction", "hidden_size"]
    if node.op == "RNN" and _activation(node):
        own.append("activations")
    weights = [query.operand(node, index) for index in (1, 2, 3)]
    return (
        all(key in own or _USUAL.get(key) == value for key, value in settings.items())
        and all(weight is None or isinstance(weight, gs.Constant) for weight in weights)
        # Peepholes.
        and query.operand(node, 7) is None
        and query.rank(node.inputs[0]) == 3
    )


def _activation(rnn: gs.Node) -> str:
    """Empty unless both directions have the same, and it is one of PyTorch's."""
    first, *others = rnn.attrs.get("activations", ["Tanh"])
    return first if first in ("Relu", "Tanh") and set(others) <= {first} else ""


def _length(node: gs.Node, edit: Rewriter) -> gs.Tensor | None:
    """[1] where all rows share it, as on a padded time axis; else [rows, 1]."""
    if (lengths := query.operand(node, 4)) is None:
        return None
    expand = query.producer(lengths, "Expand")
    shared = expand.inputs[0] if expand else lengths
    if query.same_shape(shared.shape, [1]):
        return edit.cast(shared, np.int64)
    return edit.unsqueeze(edit.cast(lengths, np.int64), 1)


def _is_zero(state: gs.Tensor | None) -> bool:
    while source := query.producer(state, "Cast", "Expand", "Reshape", "Slice"):
        state = source.inputs[0]
    values = query.constant(state)
    return state is None or (values is not None and not values.any())


def _in_order(
    steps: gs.Tensor, backwards: bool, length: gs.Tensor | None, edit: Rewriter
) -> gs.Tensor:
    """Backwards, the steps past `length` still come last."""
    if not backwards:
        return steps
    if length is None:
        return edit.op("Slice", steps, [-1], [-END], [0], [-1])
    last, count = edit.op("Sub", length, 1), edit.size(steps, 0)
    if query.rank(length) == 1:
        places = edit.op("Max", edit.op("Sub", last, edit.arange(count)), 0)
        return edit.op("Gather", steps, places, axis=0)
    places = edit.op("Max", edit.op("Sub", last, edit.positions(count, 0, len(steps.shape))), 0)
    return edit.op("GatherElements", steps, edit.op("Expand", places, edit.shape(steps)), axis=0)


def _last_step(steps: gs.Tensor, length: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    last = edit.op("Max", edit.op("Sub", length, 1), 0)
    if query.rank(length) == 1:
        return edit.op("Gather", steps, edit.squeeze(last, 0), axis=0)
    places = edit.op("Expand", last, edit.vector(1, edit.shape(steps, 1)))
    return edit.squeeze(edit.op("GatherElements", steps, places, axis=0), 0)


def _is_early(steps: gs.Tensor, length: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    return edit.op("Less", edit.positions(edit.size(steps, 0), 0, len(steps.shape)), length)


def _holding(shares: gs.Tensor, length: gs.Tensor, edit: Rewriter) -> gs.Tensor:
    """Past `length`, the gates let nothing in or out and forget nothing. The loop needs no mask."""
    gates = np.repeat([-_SATURATING, -_SATURATING, _SATURATING, 0], shares.shape[-1] // 4)
    return edit.op("Where", _is_early(shares, length, edit), shares, gates.astype(shares.dtype))


def _projected(body: Builder, state: gs.Tensor, r: np.ndarray, added: Operand) -> gs.Tensor:
    return body.op("Add", body.op("MatMul", state, r.transpose(0, 2, 1)), added)


def _gates(both: gs.Tensor, count: int, body: Builder) -> list[gs.Tensor]:
    hidden = both.shape[2] // count
    return [body.slice(both, 2, gate * hidden, (gate + 1) * hidden) for gate in range(count)]


def _lstm_gates(body: Builder, own: gs.Tensor, r: np.ndarray, state: gs.Tensor) -> list[gs.Tensor]:
    if state.shape[1] != 1 or r.dtype != np.float16 or r.shape[2] not in _SUMMED:
        return _gates(_projected(body, state, r, own), 4, body)
    # For a single row, a float32 sum for each gate is 5% faster than the product.
    row, gates = body.cast(body.unsqueeze(state, 2), np.float32), []
    for weights, share in zip(np.split(r[:, None], 4, axis=2), _gates(own, 4, body), strict=True):
        terms = body.op("Mul", row, body.cast(body.const(weights), np.float32))
        gates.append(
            body.op("Add", body.cast(body.reduce("ReduceSum", terms, [3]), r.dtype), share)
        )
    return gates


def _lstm_step(
    body: Builder, own: gs.Tensor, r: np.ndarray, old: list[gs.Tensor]
) -> list[gs.Tensor]:
    *gates, candidate = _lstm_gates(body, own, r, old[0])
    enter, leave, keep = (body.op("Sigmoid", gate) for gate in gates)
    entering = body.op("Mul", enter, body.op("Tanh", candidate))
    cell = body.op("Add", body.op("Mul", keep, old[1]), entering)
    return [body.op("Mul", leave, body.op("Tanh", cell)), cell]


def _gru_step(
    body: Builder, own: gs.Tensor, state: gs.Tensor, old: list[gs.Tensor]
) -> list[gs.Tensor]:
    ours, theirs = _gates(own, 3, body), _gates(state, 3, body)
    keep, reset = (body.op("Sigmoid", body.op("Add", ours[i], theirs[i])) for i in (0, 1))
    candidate = body.op("Tanh", body.op("Add", ours[2], body.op("Mul", reset, theirs[2])))
    return [body.op("Add", candidate, body.op("Mul", keep, body.op("Sub", old[0], candidate)))]
