"""Table formatting in each output style."""

import pytest

from voc_fv.evaluation.table_styles import TABLE_FORMATTERS


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r", "\u2028"])
@pytest.mark.parametrize("style", ["text", "markdown", "latex"])
def test_line_break_in_a_run_name_is_formatted_as_a_space(style, line_break):
    def format_table(name):
        return TABLE_FORMATTERS[style]([["class", name], [name, "0.5"]], [f"Each difference is a run minus {name}."])

    assert format_table(f"first{line_break}run") == format_table("first run")
