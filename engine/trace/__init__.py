"""From a spec to a flat network of layers."""
