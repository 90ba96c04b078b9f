"""The release. Asking `importlib.metadata` would slow every command's start."""

VERSION = "0.3.0"
