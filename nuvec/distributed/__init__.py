"""Several processes, on one machine or many, through MPI. Without a launcher, a process is a group of one."""

from nuvec.distributed.collectives import *
from nuvec.distributed.groups import Group, init, is_available

__all__ = [
    "Group", "all_gather", "all_max", "all_min", "all_sum", "average_gradients", "broadcast", "init", "is_available",
    "recv", "recv_like", "send", "sum_scatter",
]  # fmt: skip
__dir__ = __all__.copy
