"""Tuning a backbone before a cache is begun."""
