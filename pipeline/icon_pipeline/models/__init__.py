"""The model file, and what is done with one."""
