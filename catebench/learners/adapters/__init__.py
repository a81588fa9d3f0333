"""Estimators of other libraries, and users' own classes, as learners."""
