"""Studies: many runs of the one training loop, and what they show together."""
