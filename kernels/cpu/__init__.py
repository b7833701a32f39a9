"""Kernels as C, built by the system compiler."""
