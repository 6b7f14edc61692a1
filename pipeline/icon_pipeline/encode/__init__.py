"""From images to features: on any device, at any precision, and perhaps after tuning the backbone."""
