"""Training through a scenario, the folder that holds it, and its evaluation."""
