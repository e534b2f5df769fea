"""A case in, results out. The daemon and the command line call the same functions."""
