"""Measurements. Run each from the top of the checkout: `python -m benchmarks.NAME`."""

import os

# Only the hosts of a lab may send multicast, and their environment says so.
os.environ.setdefault("MOBISTREAM_LAN", "0")
