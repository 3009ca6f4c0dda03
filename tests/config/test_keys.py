import re

from backstay.config.keys import inner_section, sections
from docs import config_reference


def test_the_manual_lists_every_key_as_the_schema_has_it():
    stale = "run `python docs/config_reference.py`"
    assert config_reference.PAGE.read_text() == config_reference.page(), stale


def test_every_key_says_what_it_means():
    for path, section in sections():
        for key, field in section.model_fields.items():
            assert field.description or inner_section(field), f"{path}.{key} has no docstring"


def test_the_manuals_example_loads(load):
    (example,) = re.findall(r"```yaml\n(.*?)```", config_reference.PAGE.read_text(), re.DOTALL)
    assert [replica.label for replica in load(example).replicas] == ["127.0.0.1:8001", "second"]
