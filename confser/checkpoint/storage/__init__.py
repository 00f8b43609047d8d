"""Bytes at offsets. Nothing above this package opens a path or holds a file descriptor."""
