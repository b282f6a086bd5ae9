"""Stacking the blocks of a wide table.

A block has a fixed size, so ten times the columns make ten times the blocks. Work that is done for
each column of each block would grow a hundredfold. A stack keeps its height as the table widens.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate

import pyarrow as pa

_COLUMNS_TO_A_BLOCK = 256
_MOST_BLOCKS = 16  # which bounds the memory


def stacks(blocks: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    """The blocks, in runs that have one schema. A narrow table's come one at a time."""
    stack: list[pa.Table] = []
    for block in blocks:
        if stack and block.schema != stack[0].schema:
            yield stack
            stack = []
        stack.append(block)
        if len(stack) >= min(block.num_columns / _COLUMNS_TO_A_BLOCK, _MOST_BLOCKS):
            yield stack
            stack = []
    if stack:
        yield stack


def stacked(blocks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Joins each of the blocks' `stacks` into one table."""
    return map(join_stack, stacks(blocks))


def join_stack(stack: list[pa.Table]) -> pa.Table:
    return stack[0] if len(stack) == 1 else pa.concat_tables(stack)


def locate_blocks(stack: list[pa.Table]) -> list[slice]:
    """Where each block lies in the `join_stack` table."""
    ends = accumulate(map(len, stack))
    return [slice(end - len(block), end) for block, end in zip(stack, ends, strict=True)]
