"""What the supervisor and a child say to each other, one line at a time, over a socket pair.

The supervisor sends a `Handoff`, later `STOP` and perhaps `HURRY`. The child sends one `Started`.
Before `STOP` it may send new configs, each after `CONFIG`. The gateway answers each with another
`Started`. The end of the stream tells the child that the supervisor has died.
"""

from msgspec import Struct

STOP = b"stop\n"
HURRY = b"hurry\n"
CONFIG = b"config "


class Handoff(Struct):
    config_json: str  # with the real ports and the admin token filled in
    secret: bytes
    listener_fd: int
    link_fd: int  # this child's end of the link between the two children
    first_segment: int  # where this `serve` begins in the journal
    started_s: float  # Unix time
    log_level: int
    supervisor_fd: int | None = None  # the control process's end of its link to the supervisor
    logs_json: bool = False


class Started(Struct):
    problem: str = ""  # why it could not start, if that is the operator's to mend
