import re

from docs import api


def test_the_reference_is_current():
    assert api.PAGE.read_text("utf-8") == api.render_page(), "Run: python docs/api.py"


def test_every_public_name_has_a_summary():
    # A dataclass without a docstring is given its own signature as one.
    assert re.findall(r".*<br>(?:\w+\(.*)?$", api.render_page(), re.MULTILINE) == []
