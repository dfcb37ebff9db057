"""`Work::abort` of Gloo's sends and receives, which ends the wait for one. PyTorch exports it, but not to Python.

pybind11's conduit is its interface for handing a C++ object to other code.
"""

import ctypes
import functools
import importlib
import warnings
from typing import Any

_ABI = b"system_libstdcpp_gxx_abi_1xxx_use_cxx11_abi_1"
_TYPE_INFO, _WORK = b"St9type_info", b"N4c10d4WorkE"  # as `typeid` names them
_ABORTS = {True: "_ZN4c10d16ProcessGroupGloo8SendWork5abortEv", False: "_ZN4c10d16ProcessGroupGloo8RecvWork5abortEv"}

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(importlib.import_module("torch._C").__file__)


def abort(work: Any, is_send: bool) -> None:
    """The current or next `work.wait()` returns False."""
    type_info = ctypes.addressof(ctypes.c_char.in_dll(_library(), f"_ZTI{_WORK.decode()}"))
    if capsule := work._pybind11_conduit_v1_(_ABI, _new_capsule(type_info, _TYPE_INFO, None), b"raw_pointer_ephemeral"):
        _library()[_ABORTS[is_send]](ctypes.c_void_p(_open_capsule(capsule, _WORK)))
    else:
        warnings.warn("this PyTorch has another C++ ABI, so Gloo's threads stay until the peers exit", stacklevel=1)
