"""The ranks that a buffer's low-latency calls go without."""

import torch
from torch import Tensor

from plait._library import check
from plait._member import Member
from plait._routes import PADDED, Spec, _exchange
from plait._tensors import deliver, describe
from plait.errors import PartialError


class Mask:
    """All maskable exchanges of a member share it, so it makes the smallest one to reach it by. That is collective."""

    def __init__(self, member: Member) -> None:
        self._member, self._queried = member, False
        self._handle = _exchange(member, Spec(member.size, 1, 1, PADDED, max_tokens=1, sms=1, maskable=True)).handle

    def set(self, rank: int, masked: bool) -> None:
        member = self._member
        if not masked:
            member.follow_stream()
            check(member.library.plait_unmask(self._handle, rank))
        elif rank != member.rank:
            check(member.library.plait_mask(self._handle, rank))

    def query(self, out: Tensor) -> None:
        member, written = self._member, out if out.is_contiguous() else torch.empty_like(out, memory_format=torch.contiguous_format)
        check(member.library.plait_copy_mask(self._handle, describe(written, 1, member.size), member.stream()))
        self._queried = True
        if written is not out:
            deliver(out, written)

    def check_heeded(self) -> None:
        """Stops a caller that has had a partial result, and has no way to know which."""
        if (partial := self._member.partial) and not self._queried:
            error = PartialError(f"low_latency_query_mask_buffer was never called, and an earlier result was partial: {partial}")
            error.ranks = partial.ranks
            raise error
