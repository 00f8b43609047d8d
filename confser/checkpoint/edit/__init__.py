"""Edits of saved weights, which a class's migrations or `edit=` ask for, and all that must follow them."""
