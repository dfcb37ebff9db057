"""The `torch.distributed` backend "allsum".

`import torch` calls `register` through an entry point, in every program of the environment. So this module loads
nothing more until a group is made.
"""

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from allsum.collectives.communicator import Communicator
    from allsum.collectives.health.stats import Stats
    from allsum.integrations.distributed.group import Group

__all__ = ["check_same", "communicator", "register", "stats"]

NAME = "allsum"


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(NAME, _create_backend, extended_api=True, devices=["cpu", "cuda"])
    if "VLLM_PLUGINS" in os.environ:
        from allsum.integrations.vllm.plugin import warn_of_exclusion

        warn_of_exclusion()


def communicator(group: Any = None, device: Any = "cpu") -> "Communicator":
    """What carries a process group's collectives on `device`, once its calls so far have been made.

    The first request for a GPU's is collective, unless the group has used that GPU. The group closes it.
    """
    import torch

    return _groups_part(group, torch.device(device)).connect(torch.device(device)).ready()


def stats(group: Any = None) -> "Stats":
    """`Communicator.stats` of a process group's collectives, on every kind of device that allsum serves in it."""
    return _groups_part(group, None).stats()


def check_same(x: Any, group: Any = None) -> None:
    """`Communicator.check_same` among a process group, for a tensor or a container of tensors on one device."""
    from torch.utils._pytree import tree_leaves

    communicator(group, getattr(next(iter(tree_leaves(x)), None), "device", "cpu")).check_same(x)


def _groups_part(group: Any, device: Any) -> "Group":
    import torch.distributed as dist

    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group is {group!r}; expected a process group that this rank belongs to")
    backends = [group._get_backend(each) for each in (group._device_types if device is None else [device])]
    backends = [getattr(each, "wrapped_pg", each) for each in backends]  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    if ours := [each.group for each in backends if each.name() == NAME]:
        return ours[0]
    raise ValueError(f"this group's backend for {device or 'tensors'} is {backends[0].name()!r}; expected {NAME!r}")


def _create_backend(options: Any, given: Any) -> Any:
    from allsum.integrations.distributed.creation import create

    return create(options, given, sys._getframe(1).f_locals)
