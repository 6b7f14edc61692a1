"""Training through a scenario, the folder that holds it, and work that is made of several runs."""
