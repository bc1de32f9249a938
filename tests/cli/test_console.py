import os

import pytest

from cenn import Template


def test_control_characters_in_template_name_are_shown_as_text(cli, tmp_path):
    Template(1, 1, 0, name="a\x1b[2J\x9b\rb").save(path := tmp_path / "a.json")
    assert r"a\x1b[2J\x9b\x0db" in cli("templates", path).out


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids control characters in file names.")
def test_control_characters_in_file_name_are_shown_as_text(cli, tmp_path):
    (path := tmp_path / "\x1b]0;title\a.png").touch()
    assert r"\x1b]0;title\x07.png" in cli("run", "not", path, "-o", tmp_path / "out").err


def test_misspelled_command_gets_suggestion(cli):
    result = cli("edgs")
    assert result.status == 2 and "Did you mean 'edges'?" in result.err
    assert "Did you mean" not in cli("zzz").err
