"""What is done with a model: predict, learn, assess, edit, merge, export and review."""
