"""The typed records that pass between the folders, and into files."""
