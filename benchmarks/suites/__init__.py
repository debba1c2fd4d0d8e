"""The benchmarks that measure time and memory. `SUITES` in benchmarks/__main__.py names them."""
