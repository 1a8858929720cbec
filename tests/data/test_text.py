import pytest

from edge_rec.data.text import field_text


@pytest.mark.parametrize(
    ("stored", "text"),
    [
        ("['One.', \"It's\\ntwo.\"]", "One. It's two."),
        ("[]", ""),
        ("['Tis the season] [the 90s']", "Tis the season] [the 90s"),
        ("['a' or 'b']", "['a' or 'b']"),
        ("[REC]", "[REC]"),
    ],
)
def test_a_list_that_python_printed_reads_as_its_paragraphs(stored, text):
    assert field_text(stored) == text
