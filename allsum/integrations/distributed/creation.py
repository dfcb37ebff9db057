"""What PyTorch gets when it asks for the backend."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from allsum.integrations.distributed import NAME
from allsum.integrations.distributed.extension import load_extension
from allsum.integrations.distributed.group import Group


def create(options: Any, given: Any, request: Mapping[str, Any]) -> Any:
    """A backend, or for a group that has no other, the whole group, which then has allsum's name.

    `request` has the arguments of PyTorch's function that asks. `options` does not name the other backends.
    """
    extension = load_extension()  # before any wait, since it may have to be compiled
    if given is not None and not isinstance(given, extension.Options):
        raise ValueError(f"pg_options is a {type(given).__qualname__}; the backend {NAME!r} takes none")
    backend = extension.Backend(group := Group.from_options(options))
    if request.get("backend") != NAME or dist.get_debug_level() == dist.DebugLevel.DETAIL:  # which wraps a backend
        return backend
    whole, kind = extension.named_group(options.store, group.rank, group.size), dist.ProcessGroup.BackendType.CUSTOM
    whole._set_default_backend(kind)
    if request["device_id"]:
        whole.bound_device_id = request["device_id"]
    for device in ("cpu", "cuda"):
        whole._register_backend(torch.device(device), kind, backend)
    if hasattr(c10d, "FlightRecorderHook"):  # before 2.14, only PyTorch's own backends can reach its flight recorder
        whole._set_group_name(options.group_id)
        whole._set_group_desc(request["group_desc"])
        group.recorder = c10d.FlightRecorderHook.attach(whole)
    return whole
