"""Arguments that are awkward, wrong or refused, for every call that takes tensors."""

import contextlib
import re

import pytest
import test_deep_ep_low_latency as low_latency
import torch
from reference import pick, quantize, same, to
from test_deep_ep_elastic import Expected, elastic
from test_deep_ep_normal import PAIR, check_dispatch, dispatch, layout_arguments, opened, sums

MOST = low_latency.MOST


# Each call yields a method, right arguments for it, and a check of what it returns.


@contextlib.contextmanager
def normal_layout(group, device, x, idx, weights):
    with opened(group, device) as buffer:

        def check(result):
            check_dispatch(PAIR, group.rank(), buffer.dispatch(x, None, *result[:2], result[3], result[2], idx, weights))

        yield buffer.get_dispatch_layout, {"topk_idx": idx, "num_experts": PAIR.experts}, check


@contextlib.contextmanager
def normal_dispatch(group, device, x, idx, weights):
    with opened(group, device) as buffer:
        arguments = {"x": x, "topk_idx": idx, "topk_weights": weights, **layout_arguments(buffer, idx, PAIR.experts)[0]}
        yield buffer.dispatch, arguments, lambda result: check_dispatch(PAIR, group.rank(), result)


@contextlib.contextmanager
def normal_combine(group, device, x, idx, weights):
    rank = group.rank()
    with opened(group, device) as buffer:
        _, _, recv_weights, _, handle, _ = dispatch(buffer, PAIR, x, idx, weights)
        results = Expected(PAIR, rank, expand=False, sync=True).results().to(device)
        want = sums(PAIR, rank, [x.cpu()]), torch.where(idx >= 0, weights, 0)
        yield buffer.combine, {"x": results, "handle": handle, "topk_weights": recv_weights, "bias": x}, lambda got: same(got[:2], want)


@contextlib.contextmanager
def low_latency_dispatch(group, device, x, idx, weights):
    load = torch.zeros(PAIR.local, dtype=torch.int32, device=device)
    arguments = {"x": x, "topk_idx": idx, "num_max_dispatch_tokens_per_rank": MOST, "num_experts": PAIR.experts}
    with opened(group, device, low_latency_mode=True) as buffer:
        yield (
            buffer.low_latency_dispatch,
            {**arguments, "cumulative_local_expert_recv_stats": load},
            lambda result: low_latency.check_dispatch(PAIR, group.rank(), *result[:2]),
        )


@contextlib.contextmanager
def low_latency_combine(group, device, x, idx, weights):
    rank = group.rank()
    with opened(group, device, low_latency_mode=True) as buffer:
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, idx, MOST, PAIR.experts)
        results = low_latency.run_experts(PAIR, rank, rows)
        arguments = {"x": results, "topk_idx": idx, "topk_weights": weights, "handle": handle, "out": torch.empty_like(x)}
        yield buffer.low_latency_combine, arguments, lambda result: same(result[0], low_latency.sums(PAIR, rank))


@contextlib.contextmanager
def elastic_dispatch(group, device, x, idx, weights):
    want = Expected(PAIR, group.rank(), expand=False, sync=False)
    load = torch.zeros(PAIR.local, dtype=torch.int32, device=device)
    arguments = {"x": x, "topk_idx": idx, "topk_weights": weights, "cumulative_local_expert_recv_stats": load}
    with elastic(group, device, PAIR) as buffer:
        yield buffer.dispatch, {**arguments, "num_experts": PAIR.experts, "do_cpu_sync": False}, lambda got: want.check_rows(*got[:3])


@contextlib.contextmanager
def elastic_combine(group, device, x, idx, weights):
    want = Expected(PAIR, group.rank(), expand=True, sync=True)
    with elastic(group, device, PAIR) as buffer:
        _, _, recv_weights, handle, _ = buffer.dispatch(x, idx, weights, num_experts=PAIR.experts, do_expand=True)
        arguments = {"x": want.results().to(device), "handle": handle, "topk_weights": recv_weights, "bias": x}
        yield buffer.combine, arguments, lambda got: same(got[:2], (want.sums([x.cpu()]), torch.where(idx >= 0, weights, 0)))


CALLS = normal_layout, normal_dispatch, normal_combine, low_latency_dispatch, low_latency_combine, elastic_dispatch, elastic_combine
every_call = pytest.mark.parametrize("call", CALLS)


def tensors(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def spaced(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def awkward_tensors(group, device, call):
    with call(group, device, *PAIR.inputs(group.rank(), device)) as (method, arguments, check):
        for change in (spaced, transposed, misaligned):
            changed = {name: change(tensor) for name, tensor in tensors(arguments).items()}
            result = method(**arguments | changed)
            check(result)
            if "out" in changed:
                same(changed["out"], result[0])
            if "cumulative_local_expert_recv_stats" in changed:
                same(changed["cumulative_local_expert_recv_stats"], Expected(PAIR, group.rank(), True, True).choices.counts)
                arguments["cumulative_local_expert_recv_stats"].zero_()


@every_call
def test_awkward_tensors(ranks, call):
    ranks.run(awkward_tensors, call, size=2)


def refused(method, arguments, name, errors=(TypeError, ValueError), **changes):
    """Asserts that the changes raise an error whose text has the name, which is a pattern."""
    try:
        method(**arguments | changes)
    except errors as error:
        assert re.search(rf"\b({name})\b", str(error)), f"{name} is not in: {error}"
    else:
        raise AssertionError(f"{method.__name__} took a wrong {name}: {changes}")


def wrong_tensors(group, device, call):
    elsewhere = "cpu" if device.type == "cuda" else "meta"
    with call(group, device, *PAIR.inputs(group.rank(), device)) as (method, arguments, check):
        for name, tensor in tensors(arguments).items():
            for wrong in (tensor.double(), tensor.to(elsewhere), tensor[None]):
                refused(method, arguments, name, **{name: wrong})
            if call is not normal_layout and name != "num_tokens_per_expert":  # Where any length is right.
                blamed = "x|topk_idx|is_token_in_rank" if name in ("x", "topk_idx") else name
                refused(method, arguments, blamed, **{name: tensor[1:]})
        if "handle" in arguments:
            refused(method, arguments, "handle", handle=None)
        check(method(**arguments))


@every_call
def test_wrong_tensors(ranks, call):
    ranks.run(wrong_tensors, call, size=2)


def wrong_options(group, device):
    inputs = x, idx, _ = PAIR.inputs(group.rank(), device)
    rows, scales = to(device, quantize(x.cpu()))
    wrong_pairs = (rows, scales.double()), (rows, pick(scales, slice(1, None)).to(device)), (rows, scales, scales)

    with normal_dispatch(group, device, *inputs) as (method, arguments, check):
        for pair in wrong_pairs:
            refused(method, arguments, "x", x=pair)
        refused(method, arguments, "expert_alignment", expert_alignment=0)
        refused(method, arguments, "topk_idx", handle=method(**arguments)[4])
        check(method(**arguments))

    with low_latency_dispatch(group, device, *inputs) as (method, arguments, check):
        refused(method, arguments, "num_max_dispatch_tokens_per_rank", num_max_dispatch_tokens_per_rank=2)
        refused(method, arguments, "use_ue8m0", use_ue8m0=True)
        refused(method.__self__.low_latency_update_mask_buffer, {"rank_to_mask": 1}, "enable_shrink", mask=True)
        check(method(**arguments))

    with low_latency_combine(group, device, *inputs) as (method, arguments, check):
        refused(method, arguments, "use_logfmt", NotImplementedError, use_logfmt=True)
        check(method(**arguments))

    with elastic_dispatch(group, device, *inputs) as (method, arguments, check):
        for pair in wrong_pairs:
            refused(method, arguments, "x", x=pair)
        refused(method, arguments, "num_max_tokens_per_rank", num_max_tokens_per_rank=2)
        refused(method, arguments, "num_experts", num_experts=None)
        refused(method, arguments, "topk_idx", topk_idx=None)
        again = {"x": x, "handle": method(**arguments)[3]}
        refused(method, again, "topk_idx", topk_idx=idx)
        refused(method, again, "expert_alignment", expert_alignment=8)
        check(method(**arguments))


def test_wrong_options(ranks):
    ranks.run(wrong_options, size=2)
