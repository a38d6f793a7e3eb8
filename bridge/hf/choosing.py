"""Greedy search and sampling in which the host only queues work, and never waits for a token."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as processors
from transformers.generation import stopping_criteria as criteria

# From the sequences so far and the next token's scores, which it may overwrite, to new scores.
Processor = Callable[[Tensor, Tensor], Tensor]

# How many tokens the host may queue before it looks whether all rows have ended.
_LEAD = 3
# From this many scores on, four kernels find the largest sooner than one.
_LONG_ROW, _PART_WIDTHS = 2**16, range(512, 31, -1)
# These hold no tensor on another device, and read no value back.
_AS_THEY_ARE = (
    processors.ForcedBOSTokenLogitsProcessor,
    processors.ForcedEOSTokenLogitsProcessor,
    processors.InfNanRemoveLogitsProcessor,
    processors.LogitNormalization,
    processors.MinPLogitsWarper,
    processors.RepetitionPenaltyLogitsProcessor,
    processors.TemperatureLogitsWarper,
    processors.TopKLogitsWarper,
    processors.TopPLogitsWarper,
)
# These forbid some tokens: to the tokens, and whether they do so at a given length.
_BANS: dict[type, Callable[[Any], tuple[Tensor, Callable[[int], bool]]]] = {
    processors.MinLengthLogitsProcessor: lambda p: (p.eos_token_id, lambda n: n < p.min_length),
    processors.MinNewTokensLengthLogitsProcessor: lambda p: (
        p.eos_token_id,
        lambda n: n - p.prompt_length_to_skip < p.min_new_tokens,
    ),
    processors.SuppressTokensAtBeginLogitsProcessor: lambda p: (
        p.begin_suppress_tokens,
        lambda n: n == p.begin_index,
    ),
    processors.SuppressTokensLogitsProcessor: lambda p: (p.suppress_tokens, lambda n: True),
}


def can_choose(rules: Sequence[Any], stops: Sequence[Any]) -> bool:
    """By exact type, since a subclass may do anything."""
    kinds = {type(stop) for stop in stops}
    return (
        all(type(rule) in _AS_THEY_ARE or type(rule) in _BANS for rule in rules)
        and kinds - {criteria.EosTokenCriteria} == {criteria.MaxLengthCriteria}
        and len(kinds) == len(stops)
    )


def choose(
    prompt: Tensor,
    logits: Tensor,
    advance: Callable[[Tensor], Tensor],
    rules: Sequence[Any],
    stops: Any,
    config: Any,
) -> Tensor:
    """The sequences that transformers' loop would give, from the `logits` of the first new token.

    A row that has ended goes on with tokens of its own, which are replaced by padding afterwards.
    """
    (batch, known), device = prompt.shape, logits.device
    own = [_on_device(rule, logits) for rule in rules]
    needs_float32 = config.do_sample or any(type(rule) not in _BANS for rule in rules)
    # A place's tokens lie together, to be written by one kernel and fetched by one copy.
    tokens = torch.empty(max(stops.max_length, known + 1), batch, dtype=torch.int64, device=device)
    tokens[:known] = prompt.T
    ends = _Ends(tokens, known, stops)
    for length in range(known, len(tokens)):
        scores = logits[:, -1].float() if needs_float32 else logits[:, -1]
        so_far, new = tokens[:length].T, tokens[length]
        for rule in own:
            scores = rule(so_far, scores)
        if config.do_sample:
            scores = scores.softmax(dim=-1).div_(_noise(scores, prompt.device))
        write_largest(scores, new)
        if ends.are_reached(length) or length + 1 == len(tokens):
            break
        logits = advance(new[:, None])
    new = ends.padded(tokens[known : length + 1].T.cpu(), config._pad_token_tensor)
    return torch.cat([prompt, new.to(prompt.device)], dim=1)


def write_largest(scores: Tensor, result: Tensor) -> None:
    """As argmax, which gives each row to one of the GPU's cores: a long row is taken in parts."""
    width = _part_width(scores.shape[-1]) if scores.is_cuda else 0
    if not width:
        torch.argmax(scores, dim=-1, out=result)
        return
    largest, places = scores.unflatten(1, (-1, width)).max(dim=-1)
    part = largest.argmax(dim=-1, keepdim=True)
    torch.add(places.gather(1, part), part, alpha=width, out=result[:, None])


@functools.cache
def _part_width(vocabulary: int) -> int:
    widths = (width for width in _PART_WIDTHS if vocabulary % width == 0)
    return next(widths, 0) if vocabulary >= _LONG_ROW else 0


def _on_device(rule: Any, logits: Tensor) -> Processor:
    if type(rule) not in _BANS:
        return rule
    banned, is_on = _BANS[type(rule)](rule)
    banned = banned.flatten().long()
    banned = banned[(banned >= 0) & (banned < logits.shape[-1])].to(logits.device)
    return lambda ids, scores: (
        scores.index_fill_(1, banned, -math.inf) if is_on(ids.shape[1]) else scores
    )


def _noise(scores: Tensor, source: torch.device) -> Tensor:
    """What torch.multinomial draws, from the prompt's device: a seed then gives the same tokens."""
    noise = torch.empty(scores.shape, device=source, pin_memory=source != scores.device)
    return noise.exponential_().to(scores.device, non_blocking=True)


class _Ends:
    """Watches for the end of every row, a few tokens behind the GPU."""

    def __init__(self, tokens: Tensor, known: int, stops: Sequence[Any]) -> None:
        ids = (s.eos_token_id.flatten().tolist() for s in stops if hasattr(s, "eos_token_id"))
        self._ids: list[int] = next(ids, [])
        self._tokens, self._known = tokens, known
        self._open = set(range(tokens.shape[1]))
        self._seen, self._events = tokens, []
        if tokens.is_cuda and self._ids:
            self._seen = torch.empty(tokens.shape, dtype=tokens.dtype, pin_memory=True)
            self._stream = torch.cuda.current_stream(tokens.device)
            self._events = [torch.cuda.Event() for _ in range(_LEAD)]

    def are_reached(self, place: int) -> bool:
        """To be asked once for each place, when its tokens are queued."""
        if not self._ids:
            return False
        if self._events:
            self._seen[place].copy_(self._tokens[place], non_blocking=True)
            self._events[place % _LEAD].record(self._stream)
            place -= _LEAD - 1
            if place < self._known:
                return False
            self._events[place % _LEAD].synchronize()
        seen = self._seen[place].tolist()
        self._open = {row for row in self._open if seen[row] not in self._ids}
        return not self._open

    def padded(self, new: Tensor, padding: Tensor | None) -> Tensor:
        if not self._ids or padding is None:
            return new
        is_end = torch.isin(new, torch.tensor(self._ids, device=new.device)).long()
        is_after = is_end.cumsum(dim=1) > is_end
        return torch.where(is_after, padding.cpu(), new)[:, : int((~is_after).any(dim=0).sum())]
