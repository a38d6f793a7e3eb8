"""The mixtures of experts of transformers, traced with sizes that do not depend on the routing.

transformers sorts the tokens by expert and multiplies groups whose sizes are data. Here every
expert sees every token, and each token then picks its own experts' results.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

# What transformers' `use_experts_implementation` gives each module that holds stacked experts.
_INTERFACE = ("has_gate", "has_bias", "is_transposed", "down_proj", "_apply_gate")


def run_experts_densely(model: torch.nn.Module) -> None:
    """For a borrowed model, whose attributes are put back afterwards."""
    for module in model.modules():
        if all(hasattr(module, name) for name in _INTERFACE):
            vars(module)["forward"] = functools.partial(_dense, module)


def _dense(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    count, tokens = experts.down_proj.shape[0], hidden_states.shape[0]
    if experts.has_gate:
        inner = _project(experts, "gate_up_proj", hidden_states[None])
        inner = experts._apply_gate(inner.flatten(0, 1)).unflatten(0, (count, tokens))
    else:
        inner = experts.act_fn(_project(experts, "up_proj", hidden_states[None]))
    results = _project(experts, "down_proj", inner).flatten(0, 1)
    rows = top_k_index * tokens + torch.arange(tokens, device=top_k_index.device)[:, None]
    chosen = results.index_select(0, rows.flatten())
    if getattr(experts, "has_post_expert_norm", False):
        chosen = experts._apply_post_expert_norm(chosen, top_k_index.flatten())
    weighted = chosen.unflatten(0, rows.shape) * top_k_weights[..., None]
    return weighted.sum(dim=1).to(hidden_states.dtype)


def _project(experts: Any, name: str, rows: Tensor) -> Tensor:
    weight = getattr(experts, name)
    result = rows @ (weight if experts.is_transposed else weight.transpose(1, 2))
    return result + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else result
