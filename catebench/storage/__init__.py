"""The study directory: writing, reading and format migrations."""
