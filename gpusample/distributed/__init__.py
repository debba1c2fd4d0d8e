"""Attributes that are split over the ranks of `torch.distributed`."""
