"""Exact layer-wise inference."""

from gpusample.loaders.inference.run import inference

__all__ = ["inference"]
