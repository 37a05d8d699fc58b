"""Formatting of a table and its footnotes as plain text, Markdown, CSV or LaTeX. The first row is the header."""

import re

from voc_fv.evaluation.formatting import format_aligned_table, format_csv_rows

TableRows = list[list[str]]

# The characters that would start markup. An asterisk at the end of a cell and an underscore inside a word do not.
MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\|<`&~$]|\*(?!$)|(?<![^\W_])_|(?<=\])\(")
LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        **{character: f"\\{character}" for character in "&%$#_{}"},
    }
)


def _join_lines(text: str) -> str:
    """Replace the line breaks in `text`, which would end a table row, with spaces."""
    return " ".join(text.splitlines())


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", _join_lines(text))


def _escape_latex(text: str) -> str:
    return _join_lines(text).translate(LATEX_ESCAPES)


def _format_text(rows: TableRows, notes: list[str]) -> str:
    """Format `rows` in aligned columns, followed by one line for each of `notes`."""
    table = format_aligned_table([list(map(_join_lines, row)) for row in rows])
    return "\n".join([table, *map(_join_lines, notes)])


def _format_markdown(rows: TableRows, notes: list[str]) -> str:
    """Format `rows` as a Markdown table, followed by one paragraph for each of `notes`."""
    header, *body = rows
    delimiter_row = ["---"] + ["--:"] * (len(header) - 1)
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in (header, delimiter_row, *body)]
    return "\n\n".join(["\n".join(lines), *map(_escape_markdown, notes)])


def _format_csv(rows: TableRows, notes: list[str]) -> str:
    """Format `rows` as CSV, followed by one row for each of `notes`. A missing value ("-") becomes an empty cell."""
    table_rows = [["" if cell == "-" else cell for cell in row] for row in rows]
    note_rows = [[note] for note in notes]
    return format_csv_rows(table_rows + note_rows)


def _format_latex(rows: TableRows, notes: list[str]) -> str:
    """Format `rows` as a LaTeX tabular environment, followed by one paragraph for each of `notes`."""
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    # The preceding \\ would parse a leading [ or * as its own argument, so enclose it in braces.
    body = [re.sub(r"^[\[*]", r"{\g<0>}", line) for line in body]
    column_spec = "l" + "r" * (len(rows[0]) - 1)
    lines = [rf"\begin{{tabular}}{{{column_spec}}}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n\n".join(["\n".join(lines), *map(_escape_latex, notes)])


TABLE_FORMATTERS = {"text": _format_text, "markdown": _format_markdown, "csv": _format_csv, "latex": _format_latex}
