"""Plait for PyTorch: collectives, tensor-parallel matmuls, and the dispatch and combine of expert-parallel layers.

plait.deep_ep has DeepEP's interface. Importing either loads no library, so a process may fork until it joins.
"""

from plait._library import nccl_plugin_path
from plait.errors import (
    ClosedError,
    Error,
    InvalidError,
    MismatchError,
    NoMemoryError,
    OverflowError,
    PartialError,
    PeerLostError,
    TimeoutError,
    UnavailableError,
)
from plait.moe import Batch, Exchange
from plait.overlap import all_gather_matmul, matmul_reduce_scatter
from plait.team import Team, join

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "ClosedError",
    "Error",
    "Exchange",
    "InvalidError",
    "MismatchError",
    "NoMemoryError",
    "OverflowError",
    "PartialError",
    "PeerLostError",
    "Team",
    "TimeoutError",
    "UnavailableError",
    "all_gather_matmul",
    "join",
    "matmul_reduce_scatter",
    "nccl_plugin_path",
]
