"""From one rank's graph to kernels and buffers."""
