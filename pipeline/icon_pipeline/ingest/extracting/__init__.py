"""The steps of `icon extract`."""
