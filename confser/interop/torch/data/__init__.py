"""`ResumableLoader`, and the two ways in which it reads: by index, or from a stream."""
