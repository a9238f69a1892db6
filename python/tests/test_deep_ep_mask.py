"""enable_shrink, and the mask's calls."""

import plait
import pytest
import torch
import torch.distributed as dist
from ranks import captured, synchronize
from reference import Case, expert, same, sum_by_slot
from test_deep_ep_low_latency import MOST, check_dispatch, run_experts, sums
from test_deep_ep_normal import opened

LOST = 1


def layer(buffer, case, inputs, hooks=False):
    x, idx, weights = inputs
    rows, counts, handle, _, hook = buffer.low_latency_dispatch(x, idx, MOST, case.experts, use_fp8=False, return_recv_hook=hooks)
    if hook:
        hook()
    out, _, hook = buffer.low_latency_combine(run_experts(case, buffer.rank, rows), idx, weights, handle, return_recv_hook=hooks)
    if hook:
        hook()
    return rows, counts, out


def check_partial(case, rank, rows, counts, out):
    check_dispatch(case.but(tokens=tuple(0 if r == LOST else count for r, count in enumerate(case.tokens))), rank, rows, counts, use_fp8=False)
    weights = case.topk_weights(rank).masked_fill(case.topk_idx(rank) // case.local == LOST, 0)
    same(out, sum_by_slot(case, rank, lambda experts: expert(case.x(rank), experts), weights))


def query(buffer):
    mask = torch.full((buffer.group_size, 2), 7, dtype=torch.int32, device=buffer.device)[:, 0]
    buffer.low_latency_query_mask_buffer(mask)
    return mask.tolist()


def goes_on(group, device, how):
    case, rank = Case(), group.rank()
    inputs = case.inputs(rank, device)
    with opened(group, device, low_latency_mode=True, enable_shrink=True) as buffer:
        replay = captured(lambda: layer(buffer, case, inputs), device)
        same(replay()[2], sums(case, rank, use_fp8=False))
        assert query(buffer) == [0, 0, 0, 0]
        dist.barrier(group)
        if how == "is masked":
            buffer.low_latency_update_mask_buffer(LOST, True)
        elif rank == LOST:
            buffer.runtime.abort("on purpose")
        if rank != LOST:
            check_partial(case, rank, *replay())
            with pytest.warns(plait.PartialError, match="masked rank 1"):
                check_partial(case, rank, *layer(buffer, case, inputs, hooks=True))
            assert query(buffer) == [0, 1, 0, 0]
            for unmask in (buffer.low_latency_clean_mask_buffer, lambda: buffer.low_latency_update_mask_buffer(LOST)):
                with pytest.raises(plait.InvalidError, match="gone without rank 1"):
                    unmask()
        dist.barrier(group)


@pytest.mark.parametrize("how", ["aborts", "is masked"])
def test_goes_on_without_a_rank(ranks, how):
    ranks.run(goes_on, how)


def ignores_the_mask(group, device):
    case, rank = Case(tokens=(5, 3)), group.rank()
    inputs = case.inputs(rank, device)
    with opened(group, device, low_latency_mode=True, enable_shrink=True) as buffer:
        layer(buffer, case, inputs)
        synchronize(device)
        dist.barrier(group)
        if rank == LOST:
            buffer.destroy()
        else:
            with pytest.raises(plait.PartialError, match="low_latency_query_mask_buffer") as caught:
                for _ in range(3):
                    layer(buffer, case, inputs)
                    synchronize(device)
            assert caught.value.ranks == (LOST,) and query(buffer) == [0, 1]
            check_partial(case, rank, *layer(buffer, case, inputs))
        dist.barrier(group)


def test_a_caller_that_never_queries_the_mask_gets_an_error(ranks):
    ranks.run(ignores_the_mask, size=2)


def takes_back(group, device):
    case, rank = Case(tokens=(5, 3)), group.rank()
    with opened(group, device, low_latency_mode=True, enable_shrink=True) as buffer:
        for unmask in (buffer.low_latency_clean_mask_buffer, lambda: buffer.low_latency_update_mask_buffer(1 - rank, False)):
            buffer.low_latency_update_mask_buffer(1 - rank, True)
            assert query(buffer) == [rank, 1 - rank]
            unmask()
            assert query(buffer) == [0, 0]
        with pytest.raises(ValueError, match="rank_to_mask"):
            buffer.low_latency_update_mask_buffer(2, True)
        same(layer(buffer, case, case.inputs(rank, device))[2], sums(case, rank, use_fp8=False))


def test_a_mask_that_no_call_has_used_can_be_taken_back(ranks):
    ranks.run(takes_back, size=2)
