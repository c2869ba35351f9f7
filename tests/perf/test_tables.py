from dynorig_perf.report.builder import Row, build


def test_a_cell_stands_under_its_heading_and_a_blank_column_is_left_out():
    table = build(
        "Results",
        [
            Row({"Run": "a"}, {"Load": "8"}, {"Verdict": "valid", "Cause": ""}),
            Row({"Run": "b"}, {"Watts": "700", "Load": "16"}),
        ],
    )

    assert (table.columns, table.numeric) == (["Run", "Load", "Watts", "Verdict"], range(1, 3))
    assert [row.cells for row in table.rows] == [["a", "8", "", "valid"], ["b", "16", "700", ""]]
    assert not build("Results", [])


def test_a_run_is_named_only_in_its_first_row():
    table = build("Results", [Row({"Run": "ab"[run]}, {"Load": "8"}, run=run) for run in (0, 0, 1)])

    assert [(row.cells[0], row.run) for row in table.rows] == [("a", 0), ("", None), ("b", 1)]
