"""The model file, and its ledger of images."""
