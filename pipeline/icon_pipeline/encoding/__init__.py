"""Pixels to features, on any device and at any precision."""
