"""Running rank programs, played or real."""
