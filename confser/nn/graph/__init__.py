"""Models, and the network that runs one."""
