"""One file for each model library. Each registers itself, and imports its library only when it loads a model."""
