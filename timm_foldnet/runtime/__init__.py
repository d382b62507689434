"""All that is process-wide: the Accelerator, precision, threads, the allocator, workers and signals."""
