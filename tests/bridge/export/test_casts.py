import pytest
import torch

import bridge
from models import assert_matches, convert


def test_casts_of_tensor_values_are_traced():
    def mean_so_far(x, lengths):
        longest = int(lengths.max())
        assert isinstance(x.dim(), int)
        return x[:, :longest].sum(1) / float(lengths.sum().item()), x[:, int(lengths[0].item()) - 1]

    engine = convert(mean_so_far, (torch.randn(2, 9), torch.tensor([3, 5])))

    for lengths in ([1, 1], [9, 2], [4, 7]):
        assert_matches(engine, mean_so_far, torch.randn(2, 9), torch.tensor(lengths))
    assert not {"int", "float"} & set(globals())


class Moving(torch.nn.Module):
    def __init__(self, move):
        super().__init__()
        self.layers, self.move = torch.nn.Sequential(torch.nn.Linear(4, 4)), move

    def forward(self, x):
        self.layers = self.move(self.layers, x)
        return self.layers(x.to(self.layers[0].weight.dtype))


def test_a_layer_that_is_moved_to_where_it_is():
    model, x = Moving(lambda layers, x: layers.to(x.device, x.dtype).float()), torch.randn(2, 4)
    assert_matches(convert(model, (x,)), model, x)


def test_a_layer_that_forward_converts_is_refused_and_left_as_it_was():
    model = Moving(lambda layers, _: layers.double())
    with pytest.raises(bridge.ExportError, match=r"(?s)layers\.double.*another type or device"):
        convert(model, (torch.randn(2, 4),))
    assert model.layers[0].weight.dtype == torch.float32


def test_a_loop_over_a_cast_is_still_refused():
    def repeated(x):
        return sum(x for _ in range(int(x.sum())))

    with pytest.raises(bridge.ExportError, match="control flow depends on its data"):
        convert(repeated, (torch.ones(3),))
    assert "int" not in globals()
