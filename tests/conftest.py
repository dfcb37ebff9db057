import os
import signal

import pytest

from allsum.launch.binding import this_machine

# `spawn` sets this for thread ranks, but CUDA reads it only once, and other tests may start CUDA first.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

# Open MPI's ranks would spin, and keep the cores from their peers and from other workers' tests.
os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")

# In a Kubeflow pod, these would be flags of every `allsum run` and torchrun that a test starts.
for name in [name for name in os.environ if name.startswith("PET_")]:
    del os.environ[name]

# A suite that a shell started in the background ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """The cores that this process may use, which in a container can be far fewer than it sees."""
    machine = this_machine()
    return min(len(machine.allowed), machine.quota())
