"""Work that is made of several runs."""
