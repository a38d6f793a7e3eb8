import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import bridge
from models import assert_matches, convert
from operator_checks import check

RANGES = {"batch": (1, 3, 5), "seq": (1, 6, 11)}
PACKED_AXES = ({0: "batch", 1: "seq"}, {0: "batch"})


class WithState(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.rnn = nn.LSTM(4, 7, proj_size=3, **settings)

    def forward(self, x):
        count = self.rnn.num_layers * (1 + self.rnn.bidirectional)
        h, c = (x[0, :, :1].expand(count, -1, width) + torch.arange(width) for width in (3, 7))
        return self.rnn(x, (h.sin(), c.cos()))


class Packed(nn.Module):
    def __init__(self, rnn, total_length, between=None):
        super().__init__()
        self.rnn, self.total_length, self.between = rnn, total_length, between

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        if self.between:
            packed = packed._replace(data=self.between(packed.data))
        steps, state = self.rnn(packed)
        return pad_packed_sequence(steps, True, -2.0, self.total_length(x)), state


class Sorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(4, 5, bidirectional=True)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x.transpose(0, 1), lengths.sort(descending=True).values)
        return self.rnn(packed)[1]


def with_lengths(batch, seq):
    return torch.randn(batch, seq, 4), torch.randint(1, seq + 1, (batch,))


def check_packed(**layers):
    check(with_lengths, PACKED_AXES, RANGES, **layers)


def test_layers_with_a_dynamic_length():
    check(
        lambda batch, seq: (torch.randn(seq, batch, 4),),
        ({0: "seq", 1: "batch"},),
        RANGES,
        gru=nn.GRU(4, 5, 2, bias=False),
        relu=nn.RNN(4, 5, nonlinearity="relu", bidirectional=True),
        projected=WithState(num_layers=2, bidirectional=True),
        projected_without_bias=WithState(bias=False),
    )


def test_packed_sequences():
    check_packed(
        gru=Packed(nn.GRU(4, 5, 2, bidirectional=True), lambda x: x.shape[1]),
        projected=Packed(nn.LSTM(4, 6, proj_size=2, bidirectional=True), lambda x: 12),
        sorted=Sorted(),
    )


def test_packed_sequences_whose_sizes_depend_on_the_lengths():
    check_packed(
        to_the_longest=Packed(nn.LSTM(4, 5), lambda x: None),
        layer_on_the_data=Packed(nn.GRU(6, 5), lambda x: x.shape[1], nn.Linear(4, 6)),
    )


@pytest.mark.parametrize(
    ("kind", "both_ways", "precision"),
    [(nn.LSTM, True, "fp16"), (nn.GRU, True, "bf16"), (nn.RNN, False, "fp16")],
)
def test_packed_sequences_in_half_precision(kind, both_ways, precision):
    model = Packed(kind(4, 5, bidirectional=both_ways), lambda x: x.shape[1])
    settings = {"dynamic_shapes": PACKED_AXES, "profiles": RANGES, "make_inputs": with_lengths}
    options = {"buckets": {"seq": [11]}}
    engine = convert(model, with_lengths(3, 6), precision=precision, options=options, **settings)

    assert all(each.steps for each in engine.report.buckets)
    for sizes in [(1, 1), (4, 7), (5, 11)]:
        assert_matches(engine, model, *with_lengths(*sizes), tolerance=3e-2)


def test_a_packed_sequence_made_by_hand_is_refused():
    def unpack(data, sizes):
        return pad_packed_sequence(PackedSequence(data, sizes))

    with pytest.raises(bridge.ExportError, match="pack them in forward") as caught:
        convert(unpack, (torch.randn(3, 4), torch.tensor([2, 1])))
    assert "return pad_packed_sequence(" in str(caught.value)
