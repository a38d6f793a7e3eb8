"""What a list of detections is excused for, and what not."""

import numpy as np
import pytest

from bridge.export import Request, export
from bridge.report import FAILED, PASSED
from bridge.verify import Verifier
from graphs import parse

# Boxes that lie apart. The third and fourth nearly tie, and the last is just over the threshold.
SCORES = [0.95, 0.85, 0.7001, 0.7, 0.6, 0.5, 0.4, 0.3001, 0.1, 0.05]
TEXT = """g (float[10, 4] b, float[1, 10] x) => (float[?, 4] boxes, float[?] scores)
    <int64[1] most = {10}, float[1] overlap = {0.5}, float[1] sure = {0.3}, int64[1] zero = {0},
     int64 two = {2}> {
    s = MatMul(x, w) batch = Unsqueeze(b, zero) classes = Unsqueeze(s, zero) flat = Squeeze(s, zero)
    found = NonMaxSuppression(batch, classes, most, overlap, sure) kept = Gather<axis=1>(found, two)
    boxes = Gather(b, kept) scores = Gather(flat, kept) }"""
BOXES = (np.arange(10)[:, None] * 10 + [0, 0, 5, 5]).astype("f4")


@pytest.fixture(scope="module")
def judged():
    example = BOXES, np.array([SCORES], "f4")
    verifier = Verifier(export(parse(TEXT, w=np.eye(10, dtype="f4")), Request(example)), None, None)
    verifier.gather_valid_cases()

    def status(rows, boxes=BOXES):
        outputs = [boxes[rows], example[1][0, rows]]
        tolerance = verifier.tolerance("fp32")
        return verifier.judge("engine", verifier.cases[0], outputs, tolerance).check.status

    return status


@pytest.mark.parametrize(
    ("rows", "status"),
    [
        ([0, 1, 2, 3, 4, 5, 6, 7], PASSED),
        ([0, 1, 3, 2, 4, 5, 6, 7], PASSED),
        ([0, 1, 2, 3, 4, 5, 6], PASSED),
        ([0, 2, 3, 4, 5, 6, 7], FAILED),
        ([1, 0, 2, 3, 4, 5, 6, 7], FAILED),
        ([7, 6, 5, 4, 3, 2, 1, 0], FAILED),
        ([0, 1, 2, 3, 4, 5, 6, 7, 8], FAILED),
        ([0, 1, 2, 3, 4, 5, 6, 7, 7], FAILED),
        ([], FAILED),
    ],
)
def test_only_rows_that_hang_on_a_near_tie_may_move_come_or_go(judged, rows, status):
    assert judged(rows) == status


def test_a_box_in_another_place_is_wrong(judged):
    assert judged(list(range(8)), BOXES + 3 * (np.arange(10) == 1)[:, None].astype("f4")) == FAILED


QUERIES = """g (float[2, 40] x, float[2, 40, 3] all) => (float[2, 32, 3] rows)
    <int64[1] most = {32}, int64[1] last = {2}> {
    s = MatMul(x, w) best, places = TopK(s, most) column = Unsqueeze(places, last)
    rows = GatherND<batch_dims=1>(all, column) }"""


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({3: 5, 4: 3, 5: 4}, PASSED),
        ({31: 32}, PASSED),
        ({10: 11, 11: 10}, FAILED),
        ({30: 35}, FAILED),
        ({30: 70, 31: 71}, FAILED),
    ],
)
def test_queries_may_change_places_only_where_their_scores_nearly_tie(changes, status):
    scores = np.linspace(2, 1, 40, dtype="f4")
    scores[4:6], scores[32] = scores[3] - [1e-5, 2e-5], scores[31] - 1e-5
    example = np.stack([scores] * 2), np.random.default_rng(0).normal(size=(2, 40, 3)).astype("f4")
    exported = export(parse(QUERIES, w=np.eye(40, dtype="f4")), Request(example))
    (verifier := Verifier(exported, None, None)).gather_valid_cases()
    rows = example[1][:, :32].copy()
    rows[0, list(changes)] = example[1].reshape(80, 3)[list(changes.values())]
    outcome = verifier.judge("engine", verifier.cases[0], [rows], verifier.tolerance("fp32"))
    assert outcome.check.status == status
