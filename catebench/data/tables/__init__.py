"""Load a user's table, from a file or a DataFrame, as a `Draw`."""
