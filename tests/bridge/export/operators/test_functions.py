import math

import torch
import torch.nn.functional as F
from torch import special

from operator_checks import check


def test_special_functions():
    points = torch.cat([torch.linspace(-9.3, 20.2, 60), torch.tensor([1e-3, 1, 2, 50])])
    shares = torch.tensor([-1, -0.99999, -0.6, -0.02, 0, 1e-6, 0.04, 0.5, 0.999, 1, 1.5])
    names = "gammaln digamma i0 i0e i1 i1e bessel_j0 bessel_j1 erfcx log_ndtr spherical_bessel_j0"
    check(
        lambda: (points, shares),
        on_the_line=lambda x, p: {name: getattr(special, name)(x) for name in names.split()},
        polygamma=lambda x, p: [torch.polygamma(n, x) for n in (1, 2)],
        inverses=lambda x, p: (p.erfinv(), special.ndtri(p)),
    )


def test_zero_infinity_and_nan():
    edges = torch.tensor([-math.inf, -200, -1, -0.0, 0, 1e-6, 3, 200, math.inf, math.nan])
    check(
        lambda: tuple(t.contiguous() for t in torch.meshgrid(edges, edges, indexing="ij")),
        atan2=torch.atan2,
        fmax=torch.fmax,
        fmin=torch.fmin,
        copysign=torch.copysign,
        hypot=lambda a, b: torch.hypot(a.nan_to_num(0, 1e30, 0), b.nan_to_num(0, 0, 0)),
        logaddexp=torch.logaddexp,
        small=lambda a, b: (a.log1p() * 1e6, a.expm1() * 1e6),
        logsigmoid=lambda a, b: F.logsigmoid(a),
    )


def test_reductions_and_losses():
    check(
        lambda n: (torch.randn(n, 4), torch.randint(0, 4, (n,))),
        ({0: "n"},) * 2,
        {"n": (3, 5, 9)},
        all_axes=lambda x, ids: (x.amax(), *x.aminmax()),
        distances=lambda x, ids: (torch.cdist(x, x + 1, 1), F.pdist(x.T)),
        covariance=lambda x, ids: (x.T.cov(fweights=ids + 1), torch.corrcoef(x.T)),
        entropy=lambda x, ids: F.cross_entropy(x, ids, label_smoothing=0.1),
        gaussian=lambda x, ids: F.gaussian_nll_loss(x, x.flip(1), ids + 0.5, full=True),
        batch_statistics=lambda x, ids: F.batch_norm(x, None, None, training=True),
    )


def test_cutting_and_joining():
    check(
        lambda n: (torch.randn(n, 4),),
        ({0: "n"},),
        {"n": (5, 7, 12)},
        halves=lambda x: torch.cat([x, x + 1]).chunk(2),
        uneven=lambda x: x.chunk(3),
        sections=lambda x: x.tensor_split(3),
        stacked=lambda x: (torch.hstack([x, x]), torch.vstack([x[0], x])),
        diagonal=lambda x: x[:4].diagonal_scatter(x[0, :3], 1),
    )


def test_tensors_made_from_a_dynamic_size():
    check(
        lambda n: (torch.randn(n),),
        ({0: "n"},),
        {"n": (1, 6, 11)},
        line=lambda x: (torch.linspace(-1, 2, x.shape[0]), torch.linspace(0, x.shape[0], 4)),
        eye=lambda x: torch.eye(x.shape[0]),
        windows=lambda x: (torch.hann_window(x.shape[0]), torch.blackman_window(x.shape[0], False)),
        frequencies=lambda x: (torch.fft.fftfreq(x.shape[0], 0.5), torch.fft.rfftfreq(x.shape[0])),
    )
