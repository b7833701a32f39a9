"""How large a spec may be. Each bounds the time and memory that reading one can take."""

MAX_FILE_BYTES = 1 << 20
MAX_NODES = 200_000
MAX_NESTING = 100
MAX_RANK = 16
MAX_COMBINATIONS = 10_000
MAX_DEVICES = 65_536
MAX_SIZE = 2**63 - 1
