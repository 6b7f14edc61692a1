"""The Zarr format of cached features."""
