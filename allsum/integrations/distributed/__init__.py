"""The `torch.distributed` backend "allsum".

`import torch` calls `register` through an entry point, in every program of the environment. So this module loads
nothing more until a group is made.
"""

from typing import Any

NAME = "allsum"


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])


def _create_group(options: Any, _: Any) -> Any:
    from allsum.integrations.distributed.group import AllsumProcessGroup

    members = options.global_ranks_in_group or range(options.group_size)  # the default group lists none
    return AllsumProcessGroup(options.store, options.group_rank, members, options.timeout)
