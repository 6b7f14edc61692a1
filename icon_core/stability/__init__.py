"""Feature maps against shifted images: their objectives, and their measures."""
