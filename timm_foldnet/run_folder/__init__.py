"""A run's output folder, which training writes and which evaluation, the zoo and the studies read."""
