"""The Zarr cache of features: its format, and the one way in which it is written."""
