import json
import logging

from backstay.runtime.logs import logging_as


def test_a_json_line_holds_its_request_id_and_its_traceback(capfd, monkeypatch):
    monkeypatch.setattr(logging, "raiseExceptions", True)  # so that it is put back
    log = logging.getLogger("backstay.gateway")
    with logging_as("gateway", logging.getLogger("backstay").level, as_json=True):
        try:
            raise KeyError("k")
        except KeyError:
            log.exception("a %s", 'b"\n\udcff', extra={"request_id": "req_1"})
    line = json.loads(capfd.readouterr().err)
    assert (line["process"], line["level"], line["request_id"]) == ("gateway", "ERROR", "req_1")
    assert line["message"] == 'a b"\n\udcff'
    assert line["exception"].endswith("KeyError: 'k'")
