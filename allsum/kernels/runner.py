"""The `Runner` of a plan that is one launch. The call path runs it without Python."""

import struct
from collections.abc import Sequence
from typing import Any

from allsum.runtime import call_path
from allsum.runtime.launch import Kernel, Launch


class KernelRunner(call_path.KernelRunner):
    def __init__(self, kernel: Kernel, fields: Sequence[bytes | str], *geometry: Any, **options: Any) -> None:
        """`fields` are the kernel's struct, in whole words. The other arguments are those of a `Launch`.

        Bytes stand for themselves. In a string, "P" takes the call's next address, or null if it has no more, and "q"
        and "d" take its next number as an int64 or a double.
        """
        parameters, addresses, numbers = b"", [], []
        for field in fields:
            if isinstance(field, bytes):
                parameters += field
                continue
            for code in field:
                if code == "P":
                    addresses.append(len(parameters))
                else:
                    numbers.append((len(parameters), code == "d"))
                parameters += bytes(struct.calcsize(code))
        launch = Launch(kernel, f"{len(parameters)}s", *geometry, **options)
        super().__init__(launch, parameters.ljust(kernel.parameter_bytes, b"\0"), tuple(addresses), tuple(numbers))
