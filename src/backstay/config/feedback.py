"""The config's `feedback` section."""

from backstay.config.section import Section


class Feedback(Section):
    pass
