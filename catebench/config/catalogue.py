"""List the options of every group, for ``--list`` and for ``docs/catalogue.md``."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from catebench.config.grid import get_schema
from catebench.config.options import GLOBAL_KEY, Options, load_plugins
from catebench.parameters import REQUIRED
from catebench.registry import REGISTRIES, nuisances
from catebench.study import format_value

COMMAND = "python -m catebench.config.catalogue docs/catalogue.md"

_INTRODUCTION = f"""\
# Catalogue

Every built-in option of every group. Choose one with `group=option`, and set its keys with `group.key=value`. A key is
shown with its value in that option: `???` must be given, and `a,b` is a grid with one candidate a point.
`catebench --list` prints the same options, with [your own](extending.md) among them.

This page is written by `{COMMAND}`.
"""
_CITATION = re.compile(r"(?P<name>[^:]*?) \((?P<paper>[^()]*\b\d{4}\b[^()]*)\)(?P<rest>.*)")


def format_listing(config_dirs: Sequence[Path] = (), plugins: Sequence[str | Path] = ()) -> str:
    """Format one line for each option, including those of ``config_dirs`` and ``plugins``."""
    load_plugins(plugins)
    options = Options.discover(config_dirs)
    pairs = [(group, name) for group in options.files for name in options.list_names(group)]
    summaries = {f"{group}={name}": options.get_summary(group, name) for group, name in pairs}
    width = max(map(len, summaries))
    return "\n".join(f"{option:<{width}}  {summary}".rstrip() for option, summary in summaries.items())


def render_page() -> str:
    """Render the catalogue of built-in options as Markdown."""
    options = Options.discover()
    nuisance_rows = "".join(f"| `{name}` | {nuisances[name].summary} |\n" for name in nuisances)
    sections = [_INTRODUCTION, f"| Nuisance | Meaning |\n|---|---|\n{nuisance_rows}"]
    for group, files in options.files.items():
        rows = [_build_row(options, group, option) for option in sorted(files)]
        columns = [column for column in rows[0] if any(row[column] for row in rows)]
        table = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
        sections.append(f"## {group}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in table))
    return "\n".join(sections)


def _build_row(options: Options, group: str, option: str) -> dict[str, str]:
    summary, paper = options.get_summary(group, option), ""
    if match := _CITATION.fullmatch(summary):
        summary, paper = match["name"] + match["rest"], match["paper"]
        paper = f"{match['name']} {paper}" if paper.isdigit() else paper
    row = {"Option": f"`{option}`", "Definition": _escape_markdown(summary), "Paper": _escape_markdown(paper)}
    if group == "experiment":
        return row
    body = options.get_body(group, option)
    return row | _describe_traits(group, body.get("name", "")) | {"Keys": _format_keys(group, body)}


def _format_keys(group: str, body: dict[str, Any]) -> str:
    parameters, _ = get_schema(group, body.get("name"))
    values = {key: parameter.default for key, parameter in parameters.items()} | body
    texts = {key: _format_default(value) for key, value in values.items() if key not in ("name", "grid", GLOBAL_KEY)}
    texts |= {key: ",".join(map(_format_default, points)) for key, points in body.get("grid", {}).items()}
    return _format_code(f"{key}={text}" for key, text in texts.items())


def _format_default(value: Any) -> str:
    return "???" if value is REQUIRED else format_value(list(value) if isinstance(value, tuple) else value)


def _describe_traits(group: str, name: str) -> dict[str, str]:
    """Return the columns that show what a learner, rule, metric or objective declares."""
    if group not in ("learner", "rule", "metric", "objective"):
        return {}
    component = REGISTRIES[group][name]
    target: Any = component.target
    traits = component.traits
    if group == "learner":
        return {
            "Needs": _format_code((*target.needs, *target.builds_on)),
            "Base model": "yes" if target.uses_model else "no",
        }
    if group == "objective":
        return {"Better": traits.direction}
    if group == "rule":
        accepted = f"`{traits.metric}`" if traits.metric else traits.accepts.replace("row_losses", "with row losses")
        return {"Gives": "a blend" if traits.blend else "a pick", "Metrics": accepted}
    flags = {
        "quadratic": traits.quadratic,
        "depends on the pool": traits.pool_dependent,
        "needs outcome predictions": component.has_parameter("outcomes"),
        "baseline": traits.yardstick or traits.oracle,
        "uses the truth": traits.oracle,
    }
    return {
        "Better": traits.direction,
        "Needs": _format_code(traits.needs),
        "Notes": ", ".join(filter(flags.get, flags)),
    }


def _format_code(items: Iterable[str]) -> str:
    return ", ".join(f"`{item}`".replace("|", r"\|") for item in items)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\|*<~$]|\](?=\()|(?<!\w)_", r"\\\g<0>", text)


if __name__ == "__main__":
    _, path = sys.argv
    Path(path).write_text(render_page(), "utf-8", newline="\n")
