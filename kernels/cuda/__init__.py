"""Kernels as CUDA, built by NVRTC."""
