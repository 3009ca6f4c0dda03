from backstay.cli.columns import columns


def test_wide_and_escaped_names_keep_the_columns_in_line():
    rows = [["日本", "1"], ["\x1b", "22"], ["a", "3"]]
    assert list(columns(rows, {1})) == ["日本   1", "\\x1b  22", "a      3"]
