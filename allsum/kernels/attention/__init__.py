"""Flash attention for the GPU and the CPU. Its public names are those of `allsum.kernels`.

A call goes from functions.py through the checks of invocation.py to a `Problem`. On a GPU, dispatch.py picks a
family of kernels for the problem, and the family adds its launches to a `Program`. On the host, host.py computes it.
"""
