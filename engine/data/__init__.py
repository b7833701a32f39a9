"""Tensor values: made, read and saved."""
