"""The command-line interface."""

from catebench.cli.commands import main

__all__ = ["main"]
