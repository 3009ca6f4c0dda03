"""The config's `planning` section."""

from backstay.config.section import Section


class Planning(Section):
    pass
