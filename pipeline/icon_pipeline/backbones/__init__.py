"""Pretrained networks from open_clip, timm and transformers, behind one interface."""
