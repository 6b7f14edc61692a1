"""Encoding a cache's missing chunks, here or on Ray."""
