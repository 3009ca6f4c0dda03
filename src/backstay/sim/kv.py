"""KV memory in blocks, and the prefix cache that lives in the blocks nobody is using.

A block is private until it is full and computed. Then it is published under the hash of its
tokens and all before them, and can be shared. A published block with no holder stays until
its room is needed, least recently used first.
"""

from collections import OrderedDict
from collections.abc import Sequence

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class KvPool:
    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self._private = 0
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def used_blocks(self) -> int:
        return self._private + len(self._holders)

    def claim(self, hashes: Sequence[int], blocks: int) -> int | None:
        """Take `blocks`, sharing the leading `hashes` that are cached.

        Returns how many were shared, or None, having taken nothing, if there is no room.
        """
        shared = already_held = 0
        for block in hashes:
            if block in self._holders:
                already_held += 1
            elif block not in self._idle:
                break
            shared += 1
        if self.used_blocks + blocks - already_held > self.blocks:
            return None
        for block in hashes[:shared]:
            self._hold(block)
        self._private += blocks - shared
        while self.used_blocks + len(self._idle) > self.blocks:
            self._idle.popitem(last=False)
        return shared

    def publish(self, block: int) -> None:
        self._private -= 1
        self._hold(block)

    def release(self, published: Sequence[int], private: int) -> None:
        self._private -= private
        # The tail goes first, because a block is no use without those before it.
        for block in reversed(published):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                self._idle[block] = None

    def _hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1
