"""From any source of images to one table of them."""
