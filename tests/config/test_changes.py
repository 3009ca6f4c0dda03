from backstay.config.changes import changes
from backstay.config.schema import Config


def test_a_tenants_new_key_is_a_change_that_does_not_quote_it():
    old, new = (
        Config(replicas=[{"url": "http://127.0.0.1:1"}], tenants={"acme": {"keys": [key]}})
        for key in ("old", "new")
    )
    assert (changes(old, old), changes(old, new)) == ([], ["tenants.acme.keys changed"])
