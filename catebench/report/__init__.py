"""Format a study's stored tables for the terminal, HTML and figures."""
