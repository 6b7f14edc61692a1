"""ICON: the default method, and the recipe as published."""
