"""The Triton back end, for NVIDIA GPUs and for Triton's interpreter."""
