"""The checks: reference, sharding, gradient and expect."""
