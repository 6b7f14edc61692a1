"""Following a dataset, class names or texts that have changed."""
