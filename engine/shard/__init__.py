"""Where values live, and what moves between ranks."""
