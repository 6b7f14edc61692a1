"""A model: a classifier with its class names, its ledger of images and its history."""
