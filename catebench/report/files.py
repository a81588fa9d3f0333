"""The report's files: export figures and tables, and replace the last report without touching other files."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import pandas as pd

from catebench.errors import UserError
from catebench.report.blocks import CONTROL_CHARACTERS, Block, RenderedChart, Table
from catebench.storage.files import write_atomically
from catebench.storage.study_directory import translate_write_errors

PAGE, FIGURES = "report.html", "figures"
_MANIFEST = f"{FIGURES}/written-by-catebench.json"
_MAX_LATEX_ROWS, _MAX_LATEX_CHARACTERS = 40, 110  # for each float, which cannot cross a page
# pandas' own escaping covers neither captions, ligatures, nor characters that the default font encoding lacks.
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # after \\ they would be its arguments
    **{"-": "-{}", ",": ",{}", "−": "$-$", "–": "--", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"`": r"\textasciigrave{}", "'": r"\textquotesingle{}", '"': r"\texttt{\char34}"},
}
_LATEX_SPECIAL = re.compile(r"""[&%$#_{}\\~^<>|`"−–]|\B'|'\B|^\s*[\[*]|-(?=-)|,(?=,)""")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])")


def export_blocks(blocks: Iterable[Block]) -> dict[str, bytes]:
    """Return the contents of ``figures/`` by path: charts, their captions, and LaTeX and Markdown tables."""
    files: dict[str, bytes] = {}
    captions = []
    for block in blocks:
        if isinstance(block, RenderedChart):
            files |= {f"{block.name}.png": block.png, f"{block.name}.pdf": block.pdf}
            captions.append(f"## {block.name}\n\n{_format_markdown_caption(block)}")
        elif isinstance(block, Table) and block.name:
            files[f"{block.name}.tex"] = format_latex(block).encode()
            files[f"{block.name}.md"] = format_markdown(block).encode()
    if captions:
        files["captions.md"] = "\n".join(captions).encode()
    return {f"{FIGURES}/{name}": content for name, content in files.items()}


def format_latex(table: Table) -> str:
    """Format all of ``table`` as one or more floats, each scaled down to the line width if it is wider."""
    frame, floats = _build_frame(table), list[str]()
    for start in range(0, max(len(frame), 1), _MAX_LATEX_ROWS):
        for indices in _split_columns(frame) if table.splits_columns else [list(range(frame.shape[1]))]:
            caption = f"{table.title}, continued." if floats else f"{table.title}. {table.caption}"
            label = f"{table.name}:{len(floats) + 1}" if floats else table.name
            alignment = "".join("r" if table.columns[index].numeric else "l" for index in indices)
            floats.append(
                _format_float(frame.iloc[start : start + _MAX_LATEX_ROWS, indices], alignment, caption, label)
            )
    # LaTeX holds a limited number of floats that it has not yet placed.
    batches = ("".join(batch) for batch in itertools.batched(floats, 10, strict=False))
    return "% Needs \\usepackage{booktabs,graphicx}\n" + "\\clearpage\n".join(batches)


def _split_columns(frame: pd.DataFrame) -> list[list[int]]:
    """Group the column indices into parts that fit a line, each starting with index 0."""
    widths = [2 + max(map(len, [heading, *cells])) for heading, cells in frame.items()]
    parts = [[0]]
    for index in range(1, len(widths)):
        if parts[-1][1:] and sum(widths[other] for other in (*parts[-1], index)) > _MAX_LATEX_CHARACTERS:
            parts.append([0])
        parts[-1].append(index)
    return parts


def _format_float(frame: pd.DataFrame, alignment: str, caption: str, label: str) -> str:
    styler = frame.style.hide().format(_escape_latex).format_index(_escape_latex, axis=1)
    return rf"""\begin{{table}}
\centering\small
\caption{{{_escape_latex(caption)}}}
\label{{tab:{label}}}\smallskip
\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{%
{styler.to_latex(column_format=alignment, hrules=True).rstrip()}}}
\end{{table}}
"""


def format_markdown(table: Table) -> str:
    """Format ``table`` as its caption and a pipe table."""
    frame = _build_frame(table)
    text_columns = [column.heading for column in table.columns if not column.numeric]
    frame[text_columns] = frame[text_columns].map(_escape_markdown)
    alignment = ["right" if column.numeric else "left" for column in table.columns]
    body = frame.rename(columns=_escape_markdown).to_markdown(index=False, colalign=alignment, disable_numparse=True)
    return f"{_format_markdown_caption(table)}\n{body}\n"


def _build_frame(table: Table) -> pd.DataFrame:
    rows = [[f"{cell.text} {cell.interval}".strip() for cell in row] for row in table.rows]
    return pd.DataFrame(rows, columns=[column.heading for column in table.columns])


def _format_markdown_caption(block: RenderedChart | Table) -> str:
    return f"**{_escape_markdown(block.title)}.** {_escape_markdown(block.caption)}\n"


def _escape_latex(text: str) -> str:
    return _LATEX_SPECIAL.sub(lambda match: _LATEX_ESCAPES[match[0][-1]], re.sub(CONTROL_CHARACTERS, " ", text))


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", re.sub(CONTROL_CHARACTERS, " ", text))


def replace_report(directory: Path, files: Mapping[str, bytes]) -> list[str]:
    """Write ``files``, and return the names skipped because an edited or unrecognized file has that path."""
    with translate_write_errors(directory):
        remove_report(directory)
        if (directory / FIGURES).is_symlink():
            raise UserError(f"{directory / FIGURES} is a link, which could lead outside the directory. Remove it.")
        conflicts = [name for name, content in files.items() if _has_conflict(directory / name, content)]
        writable = {name: content for name, content in files.items() if name not in conflicts}
        manifest = {name: _compute_checksum(content) for name, content in writable.items()}
        write_atomically(
            directory / _MANIFEST, json.dumps(manifest, indent=1).encode()
        )  # first, in case of an interruption
        for name, content in writable.items():
            write_atomically(directory / name, content)
    return conflicts


def remove_report(directory: Path | None) -> None:
    """Delete the files that the last report wrote, unless they were modified since."""
    if directory is None or (figures := directory / FIGURES).is_symlink() or not (directory / _MANIFEST).is_file():
        return
    with translate_write_errors(directory):
        manifest = {}
        with suppress(ValueError, TypeError):
            manifest = dict(json.loads((directory / _MANIFEST).read_bytes()))
        # The manifest is untrusted, so it never supplies a path.
        for path in [directory / PAGE, *figures.iterdir()]:
            checksum = manifest.get(path.relative_to(directory).as_posix())
            if checksum and path.is_file() and checksum == _compute_checksum(path.read_bytes()):
                path.unlink()
        (directory / _MANIFEST).unlink()
        with suppress(OSError):
            figures.rmdir()


def _has_conflict(path: Path, content: bytes) -> bool:
    return path.is_symlink() or (path.exists() and not (path.is_file() and path.read_bytes() == content))


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
