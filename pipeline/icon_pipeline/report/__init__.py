"""Results as words, tables, figures and pages."""
