"""Differentiable operators over the kernels of the back ends, which the tracer puts into models."""
