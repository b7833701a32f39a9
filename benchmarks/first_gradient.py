"""A peer's script from start to first gradient: `first_gradient.py MODULE:FUNCTION NETWORK INPUTS.npz`."""

import pkgutil
import sys

import numpy as np

if __name__ == "__main__":
    function, network, inputs = sys.argv[1:]
    pkgutil.resolve_name(f"contenders.{function}")(network, dict(np.load(inputs)), "cpu").run()
