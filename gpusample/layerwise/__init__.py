"""Exact layer-wise inference."""

from gpusample.layerwise.run import inference

__all__ = ["inference"]
