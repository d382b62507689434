"""Datasets: sources, the decoded cache, augmentation and batches."""
