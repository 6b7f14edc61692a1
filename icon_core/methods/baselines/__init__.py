"""The methods that ICON is compared with, one file for each family."""
