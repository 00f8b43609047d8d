"""What every layer is built from."""
