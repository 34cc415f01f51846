"""Label tables and layouts, splits, the audit."""
