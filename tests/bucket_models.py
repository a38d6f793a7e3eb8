"""Random models of the layers that read along a padded axis."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8
AXES = ({0: "batch", 1: "seq"},)


def inputs(batch, seq):
    return (torch.randn(batch, seq, WIDTH),)


class Step(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(x) if self.layer is None else self.function(self.layer, x)


def over_time(layer, x):
    return layer(x.transpose(1, 2)).transpose(1, 2)


def attend(project, x, mask=None, **settings):
    q, k, v = project(x).unflatten(2, (3, 2, WIDTH // 2)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, mask, **settings).transpose(1, 2).flatten(2)


def distances(x):
    places = torch.arange(x.shape[1])
    return (places[:, None] - places).abs()


def warped(x):
    """Its rows may be padded, and its length may not."""
    grid = x.mean(1).view(-1, 2, 2, 2).tanh()
    return F.grid_sample(x[:, None], grid, align_corners=False)


def qkv():
    return nn.Linear(WIDTH, 3 * WIDTH)


def recurrent(kind, **settings):
    layer = kind(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True, **settings)
    return Step(lambda layer, x: layer(x)[0], layer)


def last_states(layer, x):
    steps, (hidden, cell) = layer(x)
    return steps + (hidden * cell).permute(1, 0, 2).flatten(1)[:, None]


def stretched(x, length, align_corners=False):
    return F.interpolate(x.mT, length, mode="linear", align_corners=align_corners).mT


def same_padding(x):
    for stride in (2, 3, 2):
        pad = 3 - x.shape[1] % stride if x.shape[1] % stride else 3 - stride
        x = F.pad(x, (0, 0, pad // 2, pad - pad // 2))
        x = F.avg_pool1d(x.mT, 3, stride).mT
    return x


# Each takes and gives [batch, length, WIDTH], and keeps the length at 1 or more.
LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "rows": lambda: Step(lambda f, x: f(x.reshape(-1, WIDTH)).view_as(x), nn.Linear(WIDTH, WIDTH)),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "attention": lambda: Step(attend, qkv()),
    "causal": lambda: Step(lambda f, x: attend(f, x, is_causal=True), qkv()),
    "masked": lambda: Step(lambda f, x: attend(f, x, (x[..., 0] > -1)[:, None, None]), qkv()),
    "biased": lambda: Step(lambda f, x: attend(f, x, -distances(x).float()), qkv()),
    "spelled attention": lambda: Step(lambda x: (x @ x.mT / 4).softmax(-1) @ x),
    "multi-head": lambda: Step(
        lambda f, x: f(x, x, x)[0], nn.MultiheadAttention(WIDTH, 2, batch_first=True)
    ),
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
    "rnn": lambda: recurrent(nn.RNN),
    "last states": lambda: Step(last_states, recurrent(nn.LSTM).layer),
    "convolution": lambda: Step(over_time, nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "strided": lambda: Step(over_time, nn.Conv1d(WIDTH, WIDTH, 3, 2, 2, dilation=2)),
    "transposed": lambda: Step(over_time, nn.ConvTranspose1d(WIDTH, WIDTH, 3, 2)),
    "edges": lambda: Step(over_time, nn.Conv1d(WIDTH, WIDTH, 3, 1, 1, padding_mode="replicate")),
    "max pool": lambda: Step(over_time, nn.MaxPool2d((1, 3), (1, 2), (0, 1))),
    "max pool of rows": lambda: Step(over_time, nn.MaxPool1d(3, 2, 1)),
    "average pool": lambda: Step(over_time, nn.AvgPool1d(3, 1, 1)),
    "group norm": lambda: Step(over_time, nn.GroupNorm(2, WIDTH)),
    "doubled": lambda: Step(over_time, nn.Upsample(scale_factor=2)),
    "interpolated": lambda: Step(over_time, nn.Upsample(scale_factor=2, mode="linear")),
    "corners": lambda: Step(over_time, nn.Upsample(None, 2, "linear", align_corners=True)),
    "stretched": lambda: Step(lambda x: x + stretched(x[:, ::3], x.shape[1])),
    "shrunk": lambda: Step(lambda x: stretched(x, x.shape[1] // 2 + 1, align_corners=True)),
    "to a fixed length": lambda: Step(lambda x: x + stretched(x, 4).prod(1, keepdim=True).tanh()),
    "from a fixed length": lambda: Step(
        lambda x: stretched(x[:, 0].view(-1, 2, 4).repeat(1, 1, 2), x.shape[1])
    ),
    "mean": lambda: Step(lambda x: x - x.mean(1, keepdim=True) / 2),
    "batch statistic": lambda: Step(lambda x: x / (x.var((0, 1), correction=0) + 1)),
    "over all rows": lambda: Step(lambda x: x.reshape(-1, WIDTH).softmax(0).view_as(x) + x),
    "largest": lambda: Step(lambda x: x + x.amax(1, keepdim=True)),
    "last": lambda: Step(lambda x: x + x[:, -1:]),
    "last row": lambda: Step(lambda x: x * x[-1]),
    "flipped": lambda: Step(lambda x: x + x.flip(1)),
    "rolled": lambda: Step(lambda x: x.roll(1, 1) - x.roll(-1, 0)),
    "running sum": lambda: Step(lambda x: x.cumsum(1).tanh()),
    "running over rows": lambda: Step(lambda x: x.flatten(0, 1).cumsum(0).view_as(x).sin()),
    "joined": lambda: Step(lambda x: torch.cat([x, x[:, :1], -x], 1)),
    "shifted": lambda: Step(lambda x: F.pad(x[:, 1:], (0, 0, 0, 2), value=0.5)),
    "every other": lambda: Step(lambda x: x[:, ::2]),
    "sorted": lambda: Step(lambda x: x.sort(1).values),
    "by the length": lambda: Step(lambda x: x / x.shape[1] + x.shape[0] % 3),
    "positions": lambda: Step(lambda x: x + torch.arange(x.shape[1]).flip(0)[:, None].sin()),
    "whole blocks": lambda: Step(lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 4))),
    "same padding": lambda: Step(same_padding),
    "branch": lambda: Step(lambda x: x * 2 if x.shape[1] > 4 else x.flip(1)),
}
ENDINGS = {
    "as it is": lambda x: x,
    "pooled": lambda x: x.mean(1),
    "last token": lambda x: x[:, -1],
    "rows": lambda x: x.reshape(-1, WIDTH),
    "time first": lambda x: x.transpose(0, 1),
    "pairs": lambda x: (x @ x.mT, x.sum()),
    "selected": lambda x: x[torch.arange(x.shape[1]).expand(x.shape[:2]) % 2 == 0],
}


def chain(*names):
    """Of layers, and then an ending."""
    layers = [LAYERS[name]() for name in names[:-1]]
    return nn.Sequential(*layers, Step(ENDINGS[names[-1]])).eval()


def random_model(seed):
    choose = random.Random(seed)
    names = [*choose.choices(list(LAYERS), k=3), choose.choice(list(ENDINGS))]
    return chain(*names), names
