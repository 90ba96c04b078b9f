"""Replacing the program of a running `serve` or `forward`, and keeping its streams."""
