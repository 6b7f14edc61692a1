"""Results as words, tables, figures and pages. Nothing here trains or scores."""
