"""The operators: one record each."""
