"""Device selection, process launch and data-parallel strategies."""
