"""A row as trained, beside the same row as served."""

from trainlab.facts.chat import ServedRow
from trainlab.facts.data import Token
from trainlab.views import served


def tokens(text):
    """A word in capitals counts."""
    return tuple(Token(hash(x.lower()), x.lower(), counted=x.isupper()) for x in text.split())


def page(trained, as_served):
    return served.render(ServedRow("train", 3, tokens(trained), tokens(as_served)))


def test_rows_that_agree_have_no_mark():
    html = page("ask YES END", "ask YES END")
    assert "the same tokens" in html
    assert "tl-differs" not in html
    assert "<small>" not in html


def test_a_line_break_after_the_end_is_no_difference():
    row = tokens("ask YES END")
    assert "tl-differs" not in served.render(ServedRow("train", 0, (*row, Token(7, "\n")), row))


def test_each_side_marks_what_the_other_lacks():
    html = page("start start ask YES", "start ask YES END")
    assert "1 token only in training" in html
    assert "1 token only when served" in html
    assert html.count("<mark") == 3  # and one in the key


def test_an_end_that_does_not_count_is_told():
    assert "1 token of the answer left out of the loss" in page("ask YES end", "ask YES END")


def test_a_long_row_keeps_its_ends_and_the_start_of_its_answer():
    text = " ".join([*(f"q{n}" for n in range(500)), *(f"A{n}" for n in range(500))])
    html = page(text, text)
    assert html.count("452 more") == 4
    assert all(f">{word}<" in html for word in ("q0", "q499", "a0", "a499"))


def test_the_text_stays_text():
    assert "<script" not in page("<script>", "<script>")
