"""Files that are written whole, read checked, and still open after their format has changed."""
