"""Manifests: tables that give images their labels."""
