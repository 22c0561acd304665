"""CUDA devices, streams and buffers, implemented on cuda-bindings and on PyCUDA."""
