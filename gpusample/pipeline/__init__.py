"""From seeds to finished tensors: schedule, hop loop, padding and prefetch."""
