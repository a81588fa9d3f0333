"""What can be said about a pool on one table, with no truth: gaps, claims and diagnostics."""
