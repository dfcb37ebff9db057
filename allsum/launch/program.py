"""From the program that the user named to the command that ranks execute."""

import importlib.machinery
import importlib.util
import os
import sys

from allsum.launch.options import Options


def find_command(options: Options, directory: str, check: bool) -> list[str]:
    """With `check`, a program that is missing here is refused before any rank starts."""
    if not options.program:
        raise ValueError("no program to run; try `allsum run -n 2 script.py`")
    if options.run_path:  # as in torchrun, it overrides both
        options = options._replace(module=False, no_python=False)
    if options.module and options.no_python:
        raise ValueError("-m runs a Python module, so it cannot go with --no-python")
    name, *arguments = options.program
    environment = os.environ | dict(options.exports)
    python = [os.environ.get("PYTHON_EXEC") or sys.executable]  # torchrun's variable
    if options.mpi and importlib.util.find_spec("mpi4py"):
        # Otherwise a rank that raises waits in MPI_Finalize for ranks that wait for it.
        python += ["-m", "mpi4py"]

    if options.module:
        if (
            check
            and python[0] == sys.executable
            and not _has_module(name, directory, environment.get("PYTHONPATH", ""))
        ):
            raise ValueError(f"no module named {name!r}")
        return [*python, "-m", name, *arguments]
    if options.run_path or (name.endswith((".py", ".pyc", ".pyz")) and not options.no_python):
        if check and not (os.path.exists if options.run_path else os.path.isfile)(os.path.join(directory, name)):
            raise ValueError(f"{name}: no such script in {directory}")
        return [*python, name, *arguments]
    return [_find_executable(name, directory, os.get_exec_path(environment)) if check else name, *arguments]


def _has_module(name: str, directory: str, python_path: str) -> bool:
    package = name.partition(".")[0]  # looking deeper would import it
    folders = [os.path.join(directory, folder) for folder in ("", *python_path.split(os.pathsep))]
    return bool(
        package and (importlib.machinery.PathFinder.find_spec(package, folders) or importlib.util.find_spec(package))
    )


def _find_executable(name: str, directory: str, search_path: list[str]) -> str:
    """Search PATH and then, as mpirun does, the working directory."""

    def is_executable(folder: str) -> bool:
        path = os.path.join(directory, folder, name)
        return os.path.isfile(path) and os.access(path, os.X_OK)

    if os.sep not in name and any(map(is_executable, search_path)):
        return name
    if is_executable(""):
        return name if os.sep in name else os.path.join(os.curdir, name)
    if os.path.exists(os.path.join(directory, name)):
        raise ValueError(f"{name} is not executable; name its interpreter first, as in `allsum run python {name}`")
    raise ValueError(f"{name}: no such program")
