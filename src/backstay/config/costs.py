"""The config's `costs` section."""

from backstay.config.section import Section


class Costs(Section):
    pass
