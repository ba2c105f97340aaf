"""`t` on a straggler shows where its host was while the others waited."""

from screens import Session
from test_stragglers import LATE, PROMPT, folder_of, rank


def test_only_the_stragglers_row_has_its_stack_and_source(tmp_path):
    (tmp_path / "train.py").write_text("".join(f"line{n}\n" for n in range(1, 11)))
    with Session(folder_of(tmp_path, rank(0, PROMPT), rank(1, LATE, loads=True))) as ui:
        assert "innermost first" not in ui.press("k", "t").text
        assert "▸    7  line7" in ui.press("escape", "j", "t").text
        assert "fetch  train.py:7" in ui.press("G").text
