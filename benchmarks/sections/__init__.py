"""One module per measurement. Each has `measure(options) -> Table`."""
