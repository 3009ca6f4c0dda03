"""Drills' results as JUnit XML."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from backstay.config.faults import printable
from backstay.records.drill import DrillResult

_FIGURES = ("answers", "answers_lost", "detect_s", "recover_s")


def junit_xml(results: list[DrillResult], *, must_apply: bool) -> bytes:
    """With `must_apply`, a drill that does not apply is a failure, and otherwise it is skipped."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="backstay drill", tests=str(len(results)))
    for result in results:
        case = SubElement(suite, "testcase", name=result.name, time=f"{result.duration_s:.3f}")
        case.set("classname", f"drills.{result.target}")
        if result.passed is None:
            message = printable(f"does not apply: {result.summary}")
            SubElement(case, "failure" if must_apply else "skipped", message=message)
            continue
        properties = SubElement(case, "properties")
        for name in _FIGURES:
            if (figure := getattr(result, name)) is not None:
                SubElement(properties, "property", name=name, value=str(figure))
        if not result.passed:
            SubElement(case, "failure", message=printable("; ".join(result.failures)))
        SubElement(case, "system-out").text = printable(result.summary)
    suite.set("failures", str(len(suite.findall("testcase/failure"))))
    suite.set("skipped", str(len(suite.findall("testcase/skipped"))))
    suite.set("errors", "0")
    suite.set("time", f"{sum(result.duration_s for result in results):.3f}")
    indent(root)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"
