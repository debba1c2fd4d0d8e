"""The CSR of each relation: building it, adding times and weights, and placing it."""
