"""Arrays to tables: scores, validity, intervals, the verdict and plot data. All statistics, and no I/O."""
