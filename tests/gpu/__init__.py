"""The CUDA platform: on a GPU where there is one, and compiled for a described one everywhere."""
