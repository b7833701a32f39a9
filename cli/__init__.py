"""The commands and their reports. Nothing here computes."""
