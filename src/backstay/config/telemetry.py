"""The config's `telemetry` section."""

from backstay.config.section import Section


class Telemetry(Section):
    pass
