"""The config's `alerts` section."""

from backstay.config.section import Section


class Alerts(Section):
    pass
