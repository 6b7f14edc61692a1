"""One file for each way of tuning. Each registers itself."""
