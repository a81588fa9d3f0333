"""Parse the command-line flags, which hold the execution options."""

import argparse
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import argcomplete

from catebench.errors import UserError, format_suggestion
from catebench.runner.run_options import CACHE_LIMIT
from catebench.version import __version__

_EPILOG = """\
examples:
  catebench -m learner=s,t metric=dr,r
  catebench data=nie_wager_b,ihdp 'metric=glob(*)' nuisance=auto,linear replicates=50
  catebench data=nie_wager_a data.n=500,2000,8000 data.noise=0.5,2
  catebench model=linear,forest model.forest.max_depth=4,8
  catebench experiment=sleeping_pills
  catebench --predict STUDY_DIRECTORY --input next_month.csv --output scored.csv

groups: data, split, learner, model, first_stage, metric, nuisance, rule, experiment
other keys: seed, replicates, policy.*, and each option's parameters (see --cfg job)

exit status: 0 success; 1 finished with failed fits; 2 invalid command, config or data"""

_HYDRA_FLAGS = {
    ("--run", "-r"): "Leave it out: a sweep of single values is one run.",
    ("--resolve", "--package", "-p"): "Use --cfg job alone: ${} is resolved for each point of the sweep.",
    ("--config-name", "-cn", "--config-path", "-cp"): "Save it as DIR/experiment/NAME.yaml, and pass --config-dir DIR "
    "experiment=NAME.",
    ("--info", "-i", "--hydra-help"): "Use --list, --cfg job or --help.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")


class _RejectHydraFlag(argparse.Action):
    def __call__(self, parser: object, namespace: object, values: object, flag: str | None = None) -> NoReturn:
        raise UserError(f"Hydra's {flag} does not apply here. {_HYDRA_FLAGS[tuple(self.option_strings)]}")


class _CompletionFinder(argcomplete.CompletionFinder):
    """Completes overrides at any position. argcomplete alone stops at the first flag that follows one."""

    def collect_completions(self, active_parsers: Any, parsed_args: Any, cword_prefix: str) -> list[str]:
        if not cword_prefix.startswith("-"):
            words = argcomplete.split_line(os.environ["COMP_LINE"], int(os.environ["COMP_POINT"]))[3]
            with suppress(UserError):  # the last flag has no value yet, so that is what to complete
                flags, _ = _build_parser()[0].parse_known_intermixed_args(words[1:])
                from catebench.config.completion import list_completions

                return list_completions(cword_prefix, flags.overrides, flags.config_dir, flags.plugin, flags.rerun)
        return super().collect_completions(active_parsers, parsed_args, cword_prefix)


def parse_flags(arguments: list[str] | None) -> argparse.Namespace:
    """Parse ``arguments``, in which flags and overrides may be in any order."""
    parser, known_flags = _build_parser()
    _CompletionFinder()(parser, always_complete_options=False)  # exits if the shell is requesting completions
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        raise UserError(f"Unknown flag {unknown[0]}. {format_suggestion(unknown[0].partition('=')[0], known_flags)}")
    if not flags.predict and (flags.input or flags.output or flags.newer_table):
        raise UserError(
            "--input, --output and --newer-table need --predict STUDY_DIRECTORY. To run a study, name its table with "
            "data.path= and its directory with --out."
        )
    if flags.predict and not (flags.input and flags.output):
        raise UserError("--predict needs --input FILE, the rows to score, and --output FILE, the file to write.")
    for name in ("out", "rerun", "report", "clear_cache", "list", "cfg", "dry_run", "scheduler", "fit_timeout"):
        if flags.predict and getattr(flags, name):
            raise UserError(f"--{name.replace('_', '-')} does not apply to --predict. Remove it.")
    return flags


def _build_parser() -> tuple[argparse.ArgumentParser, list[str]]:
    """Build the parser, and list its long flags."""
    parser = _Parser(
        prog="catebench",
        usage="catebench [flags] [key=value ...]",
        description="Sweep CATE models and selection metrics, and see which metric ranks them as oracle PEHE does.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    known_flags = ["--help"]

    def add_flag(*names: str, **settings: Any) -> None:
        known_flags.extend(name for name in names if name.startswith("--"))
        parser.add_argument(*names, **settings)

    add_flag(
        "overrides", nargs="*", metavar="key=value", help="Hydra overrides: commas, glob(), range(), lists and ${}"
    )
    add_flag("-m", "--multirun", action="store_true", help="accepted but not needed: every run is a sweep")
    add_flag("--out", type=Path, metavar="DIR", help="output directory (default: outputs/DATE/TIME)")
    add_flag("--cache", type=Path, metavar="DIR", default=Path("outputs/cache"), help="cache directory (%(default)s)")
    add_flag("--no-cache", action="store_true", help="neither read nor write the cache")
    add_flag("--cache-limit", metavar="SIZE", default=CACHE_LIMIT, help="cache size after trimming (%(default)s)")
    add_flag("--clear-cache", action="store_true", help="delete the fits in the cache, and exit")
    add_flag("--jobs", type=int, metavar="N", help="worker processes (default: all cores; 0: in-process)")
    add_flag("--scheduler", metavar="ADDRESS", help="fit on the workers of this Dask scheduler")
    add_flag("--fit-timeout", type=float, metavar="SECONDS", help="timeout for one fit, including all its folds")
    add_flag("--config-dir", "-cd", type=Path, metavar="DIR", action="append", default=[], help="YAML config directory")
    add_flag("--plugin", metavar="MODULE", action="append", default=[], help="module or file that registers components")
    add_flag("--rerun", type=Path, metavar="FILE", help="run a study.yaml again; overrides extend it")
    add_flag("--report", type=Path, metavar="DIR", help="rebuild a finished study's report, and exit")
    add_flag("--baseline", metavar="METRIC", help="in the report, test every other metric against this one")
    add_flag("--predict", type=Path, metavar="DIR", help="refit a finished study's selection, score --input, and exit")
    add_flag("--input", type=Path, metavar="FILE", help="with --predict: the rows to score")
    add_flag("--output", type=Path, metavar="FILE", help="with --predict: the .csv, .tsv or .parquet file to write")
    add_flag("--newer-table", type=Path, metavar="FILE", help="with --predict: refit on this table, not the study's")
    add_flag("--no-report", action="store_true", help="write the tables only")
    add_flag("--debug", action="store_true", help="fit in-process, and raise the first error with its traceback")
    add_flag("--list", action="store_true", help="list every option, one line each")
    add_flag("--cfg", "-c", choices=["job"], help="print the study's config, and exit")
    add_flag("--dry-run", action="store_true", help="count trials and fits, estimate the disk usage, and exit")
    for names in _HYDRA_FLAGS:
        parser.add_argument(*names, nargs="?", action=_RejectHydraFlag, help=argparse.SUPPRESS)
    add_flag("--version", action="version", version=f"catebench {__version__}")
    return parser, known_flags
