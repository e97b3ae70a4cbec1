"""What Python 2 meant by code that Python 3 can also read."""
