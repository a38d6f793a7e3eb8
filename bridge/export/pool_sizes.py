"""Keeps a pooling's output size free of conditions.

torch 2.11 asks whether the stride divides the size, to no effect, and each pooled axis of each
layer would double the sides. Later releases just divide.
"""

from __future__ import annotations

import contextlib
import operator
from typing import Any
from unittest import mock

from torch import _meta_registrations


def plain_pool_sizes() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(_meta_registrations, "div_rtn", operator.floordiv, create=True)
