"""Trees as typed nodes, and how live objects take part in them."""
