"""Attention as two loops in the graph: over blocks of queries, and over the blocks of keys that each may see.

Only one block of scores exists at a time, and the work follows the number of blocks that the mask keeps.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_xla._src.capture import control_flow

PARTIAL, FULL = 1, 2  # In a full block every query sees every key, and the mask is not asked.


class Block(NamedTuple):
    """One step of the inner loop, for all heads."""

    queries: Tensor  # Their positions.
    keys: Tensor  # Their positions, [batch or 1, heads or 1, keys].
    slots: Tensor  # Where each head's block is, among the blocks of all heads.
    is_visible: Tensor  # Broadcasts to the scores.
    is_used: Tensor | None  # False for a head that has fewer blocks than another.


@dataclasses.dataclass
class Attention:
    """Operands are [batch, heads, tokens, features]. The functions also get the positions of the queries and keys."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    kinds: Tensor  # [batch or 1, heads or 1, blocks of queries, blocks of keys]: 0, PARTIAL or FULL.
    block_sizes: tuple[int, int]
    mask: Callable[[Tensor, Tensor], Tensor]
    modify: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda scores, *_: scores
    # From the scores and the gradient of the modified ones: their gradient, then those of the tensors that it reads.
    modify_backward: Callable[..., Sequence[Tensor]] = lambda _, grad, *__: [grad]
    dropout: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        self.dtype = torch.promote_types(self.query.dtype, torch.float32)
        self.batch, self.heads, self.length = self.query.shape[:3]
        # Grouped heads share one product, unless each has blocks of its own.
        self.key_heads = self.heads if self.kinds.shape[1] > 1 else self.key.shape[1]

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, and each query's logsumexp and greatest score, which are -inf if it sees nothing."""
        keys, values = self._key_blocks(self.key), self._key_blocks(self.value)

        def attend(query: Tensor, for_each_block: Callable[..., list[Tensor]]) -> list[Tensor]:
            def step(block: Block, output: Tensor, total: Tensor, greatest: Tensor) -> list[Tensor]:
                scores = self._scores(query, self._take(keys, block), block)[1]
                new_greatest = torch.maximum(greatest, scores.amax(3, keepdim=True))
                shift = new_greatest.masked_fill(new_greatest == -math.inf, 0)
                weights, kept = (scores - shift).exp(), (greatest - shift).exp()
                product = self._times(self._dropped(weights), self._take(values, block))
                return [output * kept + product, total * kept + weights.sum(3, keepdim=True), new_greatest]

            zeros = query.new_zeros(*query.shape[:3], 1)
            start = query.new_zeros(*query.shape[:3], values.shape[2]), zeros, zeros - math.inf
            output, total, greatest = for_each_block(step, start)
            return [output / total.masked_fill(total == 0, 1), greatest + total.log(), greatest]

        output, logsumexp, greatest = self._for_each_row(lambda loop, _, query: attend(query, loop), [], [self.query])
        return laid_out_like(self.query, output), logsumexp.squeeze(3), greatest.squeeze(3)

    def backward(
        self,
        grad: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        grad_logsumexp: Tensor | None,
        read: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Return the gradients of the three operands, then those of the tensors that `modify` has `read`."""
        keys, values = self._key_blocks(self.key), self._key_blocks(self.value)
        baseline = (grad.to(self.dtype) * output).sum(3) - (0 if grad_logsumexp is None else grad_logsumexp)
        shift = logsumexp.masked_fill(logsumexp == -math.inf, 0)

        def row(for_each_block: Callable[..., list[Tensor]], sums: Sequence[Tensor], *rows: Tensor) -> list[Tensor]:
            query, grad, baseline, shift = rows

            def step(block: Block, of_keys: Tensor, of_values: Tensor, *others: Tensor) -> list[Tensor]:
                key, value = self._take(keys, block), self._take(values, block)
                raw, scores = self._scores(query, key, block)
                weights = (scores - shift).exp()
                dropped = self._dropped(weights)
                grad_scores = dropped * self._times(grad, value.mT) - weights * baseline
                grad_scores, *of_read = self.modify_backward(raw, grad_scores, block.queries, block.keys)
                grad_scores = torch.where(block.is_visible, grad_scores.to(raw.dtype) * self.scale, 0)
                return [
                    of_keys.index_add(0, block.slots, self._over_queries(grad_scores, query)),
                    of_values.index_add(0, block.slots, self._over_queries(dropped, grad)),
                    *map(torch.add, others, [*of_read, self._times(grad_scores, key)]),
                ]

            return for_each_block(step, [*sums, torch.zeros_like(query)])

        sums = [each.new_zeros(each.shape, dtype=self.dtype) for each in (keys, values, *read)]
        rows = [self.query, grad, baseline.unsqueeze(3), shift.unsqueeze(3)]
        of_keys, of_values, *of_read, of_query = self._for_each_row(row, sums, rows)
        operands = self._from_key_blocks(of_keys, self.key), self._from_key_blocks(of_values, self.value)
        return [
            laid_out_like(self.query, of_query),
            *operands,
            *(a.to(b.dtype) for a, b in zip(of_read, read, strict=True)),
        ]

    def fold_mask(self, visit: Callable[..., list[Tensor]], start: Sequence[int]) -> list[Tensor]:
        """Fold over the blocks, with no scores. Each query has int32 numbers, shared by heads that have one mask."""
        one = torch.zeros(1, dtype=torch.long, device="xla")
        sizes = self.mask(one, one.expand(*self.kinds.shape[:2], 1)).shape[:2]
        rows = self.query.new_zeros(*torch.broadcast_shapes(sizes, self.kinds.shape[:2]), self.length, 1)
        return self._for_each_row(lambda loop, _, row: loop(visit, [row.int() + each for each in start]), [], [rows])

    def _for_each_row(self, row: Callable[..., list[Tensor]], carry: list[Tensor], rows: list[Tensor]) -> list[Tensor]:
        """`row` takes the inner loop, the carry and a block of each of `rows`. It gives the carry and other blocks."""
        size = self.block_sizes[0]
        kinds = self.kinds.movedim(2, 0)
        order = (kinds == 0).to(torch.int32).argsort(dim=3, stable=True)
        positions = torch.arange(len(kinds) * size, device="xla").view(-1, size)
        plans = [(kinds != 0).sum(3).amax((1, 2)), order, kinds.gather(3, order), positions]
        self.generator = torch.Generator("xla").manual_seed(self.seed) if self.dropout else None

        def step(now: Sequence[Tensor]) -> list[Tensor]:
            count, *plan = now[len(carry) : len(carry) + len(plans)]

            def for_each_block(visit: Callable[..., list[Tensor]], start: Sequence[Tensor]) -> list[Tensor]:
                return control_flow.while_loop(
                    lambda state: [state[0] < count],
                    lambda state: [state[0] + 1, *visit(self._block(state[0], *plan), *state[1:])],
                    [torch.zeros_like(count), *start],
                )[1:]

            return row(for_each_block, now[: len(carry)], *(each.to(self.dtype) for each in now[-len(rows) :]))

        with torch.no_grad(), torch.autocast("xla", enabled=False):
            xs = [*plans, *(_in_blocks(each.detach(), size).movedim(2, 0) for each in rows)]
            results = control_flow.scan(step, carry, xs, len(kinds))
        joined = (each.movedim(0, 2).flatten(2, 3)[:, :, : self.length] for each in results[len(carry) :])
        return [*results[: len(carry)], *joined]

    def _block(self, step: Tensor, order: Tensor, kinds: Tensor, queries: Tensor) -> Block:
        (size, blocks), length = (self.block_sizes[1], order.shape[2]), self.key.shape[2]
        index, kind = (each.index_select(2, step.view(1)) for each in (order, kinds))
        keys = index * size + torch.arange(size, device="xla")
        firsts = torch.arange(self.batch * self.key_heads, device="xla").view(self.batch, -1, 1) * blocks
        # The positions of the padding never reach the user's functions.
        known = queries.clamp_max(self.length - 1), keys.clamp_max(length - 1)
        is_visible = (self.mask(*known) | (kind == FULL).unsqueeze(3)) & ((keys < length) & (kind != 0)).unsqueeze(2)
        if self.length % len(queries):
            is_visible = is_visible & (queries < self.length).unsqueeze(1)
        is_used = (kind != 0).unsqueeze(3) if kind.numel() > 1 else None
        return Block(*known, (firsts + index).flatten(), is_visible, is_used)

    def _key_blocks(self, x: Tensor) -> Any:
        heads = x.detach().unsqueeze(2).expand(self.batch, -1, self.key_heads // x.shape[1], -1, -1).flatten(1, 2)
        return _in_blocks(heads, self.block_sizes[1]).flatten(0, 2).clone(memory_format=torch.contiguous_format)

    def _from_key_blocks(self, grad: Tensor, x: Tensor) -> Tensor:
        heads = grad.view(self.batch, x.shape[1], self.key_heads // x.shape[1], -1, x.shape[3])[..., : x.shape[2], :]
        return laid_out_like(x, heads.sum_to_size(x.unsqueeze(2).shape).squeeze(2))

    def _take(self, blocks: Tensor, block: Block) -> Tensor:
        taken = blocks.index_select(0, block.slots).unflatten(0, (self.batch, -1)).to(self.dtype)
        return taken if block.is_used is None else torch.where(block.is_used, taken, 0)

    def _grouped(self, x: Tensor) -> Tensor:
        return x.reshape(self.batch * self.key_heads, -1, x.shape[3])

    def _times(self, x: Tensor, by_key_head: Tensor) -> Tensor:
        return torch.bmm(self._grouped(x), by_key_head.flatten(0, 1)).view(*x.shape[:3], -1)

    def _over_queries(self, scores: Tensor, x: Tensor) -> Tensor:
        return torch.bmm(self._grouped(scores).mT, self._grouped(x))

    def _scores(self, query: Tensor, key: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        raw = self._times(query, key.mT) * self.scale
        return raw, torch.where(block.is_visible, self.modify(raw, block.queries, block.keys).to(raw.dtype), -math.inf)

    def _dropped(self, weights: Tensor) -> Tensor:
        """Both passes loop alike, and so draw alike."""
        if not self.dropout:
            return weights
        is_kept = torch.rand(weights.shape, generator=self.generator, device="xla") >= self.dropout
        return weights * is_kept / (1 - self.dropout)


def _in_blocks(x: Tensor, size: int) -> Any:
    return F.pad(x, (0, 0, 0, -x.shape[2] % size)).unflatten(2, (-1, size))


def laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    """With the model's dtype and memory order, and the features last, as PyTorch's shape functions promise."""
    order = sorted(range(3), key=lambda dim: -model.stride()[dim])
    return torch.empty_permuted(values.shape, [*order, 3], dtype=model.dtype, device="xla").copy_(values)
