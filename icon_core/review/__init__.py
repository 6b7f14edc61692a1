"""Finding wrong labels, near-copies, and what to label next, in time and memory that grow with the rows."""
