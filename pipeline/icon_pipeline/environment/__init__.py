"""This computer and what it can reach: the terminal, devices, optional packages and the model hub."""
