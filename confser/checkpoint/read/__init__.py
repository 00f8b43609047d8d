"""Reading checkpoints: verified bytes, `load`, `restore`, and parts by path."""
