"""Arrays, wherever their values lie: in memory, on a device, in a file or across ranks."""
