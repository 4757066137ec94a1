"""The two front ends: the console and the command line."""
