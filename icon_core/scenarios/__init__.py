"""Which rows make each task, and the metrics of a pass through the tasks."""
