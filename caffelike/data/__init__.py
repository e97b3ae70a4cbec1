"""From stored records to batches of net input, in NumPy."""
