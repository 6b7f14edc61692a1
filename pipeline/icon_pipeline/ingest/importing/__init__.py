"""`icon import`: features that were made elsewhere."""
