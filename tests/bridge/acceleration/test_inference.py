"""What watching and trials find out, with no conversion."""

import contextlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import bridge
from bridge.acceleration import axes, example, ranges, results, rows
from bridge.acceleration.rehearsal import refuse_notes, rehearse
from bridge.acceleration.trial import Trial
from bridge.acceleration.watch import Watch, sites_of
from bridge.acceleration.weights import Weights
from bridge.report.application import ApplicationReport, Part
from models import DEVICE


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def watched(model, *calls):
    model.eval().to(DEVICE)
    watch = Watch(sites_of({"": model}), ())
    with watch.watching(), torch.no_grad():
        for call in calls:
            model(*(value.to(DEVICE) if torch.is_tensor(value) else value for value in call))
    return list(watch.forms.values())


def inferred(model, *calls):
    [form] = watched(model, *calls)
    trial = Trial(form.site, form.examples[0])
    return axes.sizes_of(form, trial), trial


def ids(*shape):
    return torch.randint(20, shape)


def test_equal_lengths_are_told_apart_and_a_mask_moves_with_its_picture():
    model = Net(lambda m, x, mask: m.conv(x * mask[:, None]), conv=nn.Conv2d(3, 4, 3))
    sizes, trial = inferred(model, (torch.randn(3, 3, 16, 16), torch.ones(3, 16, 16)))
    assert {size.name: size.axes for size in sizes} == {
        "batch": (("args_0", 0), ("args_1", 0)),
        "height": (("args_0", 2), ("args_1", 1)),
        "width": (("args_0", 3), ("args_1", 2)),
    }
    assert ranges.profiles_for(sizes, trial, 1e10) == [
        {"batch": (1, 3, 64), "height": (4, 16, 32), "width": (4, 16, 32)}
    ]


@pytest.mark.parametrize("limit", [37, 700])
def test_a_length_grows_to_the_models_own_limit(limit):
    def embed(m, x):
        return m.words(x) + m.places(torch.arange(x.shape[1], device=x.device))

    model = Net(embed, words=nn.Embedding(20, 8), places=nn.Embedding(limit, 8))
    sizes, trial = inferred(model, (ids(1, 4),), (ids(1, 6),), (ids(1, 6),))
    assert ranges.profiles_for(sizes, trial, 1e10) == [{"batch": (1, 1, 64), "seq": (1, 6, limit)}]


def test_long_rows_and_many_rows_get_a_profile_each_where_both_cost_too_much():
    sizes, trial = inferred(nn.Linear(64, 64), (torch.randn(3, 5, 64),))
    assert ranges.profiles_for(sizes, trial, 2e7) == [
        {"batch": (1, 3, 4), "seq": (1, 5, 512)},
        {"batch": (1, 3, 32), "seq": (1, 5, 64)},
    ]


def test_large_outputs_narrow_the_batch(monkeypatch):
    monkeypatch.setattr(ranges, "_ELEMENTS", 2**17)
    sizes, trial = inferred(nn.Linear(2, 1000), (torch.randn(3, 2),))
    assert ranges.profiles_for(sizes, trial, 1e10) == [{"batch": (1, 3, 16)}]


def test_lengths_are_cut_with_their_rows():
    def last(m, x, lengths):
        return x[torch.arange(len(x), device=x.device), lengths - 1] @ x.new_ones(4)

    sizes, trial = inferred(Net(last), (torch.randn(3, 7, 4), torch.tensor([7, 2, 5])))
    assert ranges.profiles_for(sizes, trial, 1e10)[0]["seq"] == (1, 7, 512)


STEPS = {
    "cast": (lambda step: step[None].expand(2).float(), "float32"),
    "counted with": (lambda step: (step * 3 % 7).float(), "int64"),
    "told by its type": (lambda step: step.float() + step.is_floating_point(), "int64"),
}


@pytest.mark.parametrize(("function", "wanted"), STEPS.values(), ids=STEPS)
def test_an_integer_may_become_a_fraction_only_if_it_is_just_cast(function, wanted):
    [form] = watched(Net(lambda m, x, step: x + function(step)), (torch.ones(2), torch.tensor(4)))
    carriers = example.widened(form.site, form.examples[0], example.varying_numbers(form))
    assert carriers == {"args_1": wanted}


def test_few_calls_are_kept_of_many():
    calls = [(torch.randn(1 + index % 50, 4), index) for index in range(300)]
    [form] = watched(Net(lambda m, x, step: x + step), *calls)
    assert form.count == 300 and len(form.shapes) == 50 and len(form.examples) < 16
    assert len(form.examples[0].args[0]) == 50


ROWS = {
    "independent": (lambda x: (x.sum(1), x.transpose(0, 1), torch.ones(3)), (0, 1, None)),
    "mean": (lambda x: x - x.mean(0), None),
    "softmax": (lambda x: x.softmax(0), None),
    "running sum": (lambda x: x.cumsum(0), None),
    "only for large values": (lambda x: x / x.max().clamp(min=1e3), None),
    "pairs": (lambda x: x[:, 0] @ x[:, 0].T, None),
    "count": (lambda x: x / len(x), None),
    "only for many rows": (lambda x: x * 2 if len(x) > 100 else x, None),
}


@pytest.mark.parametrize(("function", "wanted"), ROWS.values(), ids=ROWS)
def test_rows_count_as_independent_only_if_they_are(function, wanted):
    model = Net(lambda m, x: function(m.words(x)), words=nn.Embedding(20, 4))
    (batch, *_), trial = inferred(model, (ids(1, 6),))
    assert rows.row_axes(batch, {}, trial, 1e9) == wanted


def keep(m, x):
    m.last = x * 2
    return x


EFFECTS = {
    "random numbers": lambda m, x: x + torch.rand_like(x),
    "writes into its argument": lambda m, x: x.add_(1),
    "keeps a tensor in last": keep,
    "keeps a tensor in total": lambda m, x: x + m.total.add_(1),
}


@pytest.mark.parametrize("words", EFFECTS)
def test_a_call_with_an_effect_that_an_engine_lacks_is_refused(words):
    [form] = watched(Net(EFFECTS[words], total=nn.Buffer(torch.zeros(2))), (torch.ones(2),))
    with pytest.raises(bridge.ExportError, match=words), torch.no_grad():
        rehearse(form.site, form.examples[0])


def test_a_draw_that_changes_no_result_is_let_through():
    [form] = watched(Net(lambda m, x: (torch.rand([]), x + 1)[1]), (torch.ones(2),))
    state = torch.get_rng_state()
    assert rehearse(form.site, form.examples[0]).result.tolist() == [2, 2]
    assert torch.equal(state, torch.get_rng_state())


NOTES = {
    "size": (lambda m, x: len(x), True),
    "statistic": (lambda m, x: x.mean().item(), True),
    "count": (lambda m, x: m.note + 1, False),
    "cache that grows": (lambda m, x: max(m.note, len(x)), False),
}


@pytest.mark.parametrize(("function", "is_refused"), NOTES.values(), ids=NOTES)
def test_a_note_of_the_latest_call_is_refused(function, is_refused):
    def forward(m, x):
        m.note = function(m, x)
        return x + 1

    model = Net(forward, note=0)
    sizes, trial = inferred(model, (torch.randn(3),))
    [form], before = watched(model, (torch.randn(3),)), model.note
    refusal = pytest.raises(bridge.ExportError, match="latest call in note")
    with refusal if is_refused else contextlib.nullcontext():
        refuse_notes(form.site, trial.call, trial.tensors(ranges.elsewhere(sizes, trial)))
    assert model.note == before


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize("make", [torch.zeros, lambda n: torch.from_numpy(np.zeros(n))])
def test_a_write_is_seen_by_every_reader_of_a_weight(make, size):
    weight = make(size)
    first, second = Weights(), Weights()
    before = first.read([weight])
    assert (weight * 2).sum() == 0 and first.are_untouched()
    weight.data[3] = 1
    second.read([weight])
    assert second.are_untouched() and not first.are_untouched()
    assert first.read([weight]) != before
    assert second.are_untouched() and first.are_untouched()


def detections(score=0.9, xmin=100, label="cat", level=200):
    box = {"xmin": xmin, "ymin": 0, "xmax": 300, "ymax": 200}
    return [{"score": score, "label": label, "box": box}], Image.new("L", (8, 8), level), [7, 80]


def test_results_agree_within_rounding_and_no_further():
    def difference(result):
        frozen = map(results.frozen, (result, detections()))
        return results.difference(*frozen, bridge.Tolerance(rtol=1e-2))

    assert not difference(detections(score=0.901, xmin=101, level=201))
    assert "['score']" in difference(detections(score=0.8))
    assert "['xmin'] is 103" in difference(detections(xmin=103))
    assert "'dog', not 'cat'" in difference(detections(label="dog"))
    assert "result[1] is off" in difference(detections(level=190))
    assert "is 81, not 80" in difference((*detections()[:2], [7, 81]))
    assert "of 0 items" in difference(([], *detections()[1:]))


def test_a_long_report_only_counts_the_small_parts_that_stayed():
    parts = [Part(f"part_{n}", "Linear", 1, 0.001, [], ["why"]) for n in range(20)]
    parts += [Part("large", "Linear", 1, 0.5, [], []), Part("small", "Linear", 1, 0, ["fp32"], [])]
    report = ApplicationReport("App", "tensorrt", parts, 2.0, 1.0, True, False)
    for text in (str(report), report.html()):
        assert "20 more stay in PyTorch" in text and "part_3" not in text
    assert [part.path for part in report.listed] == ["large", "small"]


def test_names_stay_text_in_the_page():
    name = "<script>alert(1)</script>"
    parts = [Part(name, name, 1, 0.5, [name], [name])]
    page = ApplicationReport(name, "tensorrt", parts, 2.0, 1.0, True, False).html()
    assert "<script>" not in page and page.count("&lt;script&gt;") == 6
