"""What is kept of a class in place of its rows."""
