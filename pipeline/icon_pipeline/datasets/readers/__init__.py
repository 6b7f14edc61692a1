"""One file for each kind of dataset. Each registers itself."""
