"""The files, classes and options that the commands read."""
