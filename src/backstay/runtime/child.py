"""The main module of both children: `python -m backstay.runtime.child gateway|control FD`.

It imports late: signals are dealt with first, and each child loads only its own half.
"""

import sys


def main(role: str, lifeline_fd: int) -> int:
    import signal

    # Only the supervisor decides when to stop, though a service manager signals every process.
    # A handler, since the gateway's workers would inherit SIG_IGN.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)

    import uvloop

    from backstay.records.problem import Problem
    from backstay.runtime.lifeline import Lifeline
    from backstay.runtime.logs import logging_as

    lifeline = Lifeline(lifeline_fd)
    if role == "gateway":
        from backstay.runtime.gateway_process import run
    else:
        from backstay.runtime.control_process import run

    with logging_as(role, lifeline.handoff.log_level, as_json=lifeline.handoff.logs_json):
        try:
            uvloop.run(run(lifeline))
        except Problem as problem:
            lifeline.report(str(problem))
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
