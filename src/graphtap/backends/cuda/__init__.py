"""The backend "cuda": generated kernels, launched as CUDA graphs. See docs/internals/cuda.md."""
