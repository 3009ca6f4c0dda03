"""The config's `drills` section."""

from backstay.config.section import Section


class Drills(Section):
    pass
