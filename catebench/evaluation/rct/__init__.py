"""Evaluation under ``split=rct``, where the untouched rows of a randomized trial stand in for the true effect."""
