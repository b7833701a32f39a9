"""The sides of a comparison. Each module is imported only in the process that runs it."""
