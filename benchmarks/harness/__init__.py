"""What all benchmarks share: graphs, the model, checks of batches, timing and reports."""
