"""Which calls of torch can compute some rows without the others. Importing registers the rules."""

from gpusample.nn.tracing.rules import edges, indexing, products, rowwise, shapes

__all__ = ["edges", "indexing", "products", "rowwise", "shapes"]
