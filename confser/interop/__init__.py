"""Other systems: DL4J, PyTorch and JAX. Their names and layouts stop here."""
