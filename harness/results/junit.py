"""A run as JUnit XML, in the strict form that pytest calls xunit2: a case has no properties."""

import re
from datetime import UTC, datetime
from xml.etree.ElementTree import Element, SubElement, tostring

from harness.results.check import DID_NOT_RUN, Check
from harness.results.run import Run

TAGS = {"failed": "failure", "broken": "error", "skipped": "skipped"}
NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def document(run: Run) -> bytes:
    counts = run.counts()
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name="harness",
        tests=str(len(run.checks) + len(run.not_run)),
        failures=str(counts["failed"]),
        errors=str(counts["broken"]),
        skipped=str(counts["skipped"] + len(run.not_run)),
        time=f"{run.stop - run.start:.3f}",
        timestamp=datetime.fromtimestamp(run.start, UTC).isoformat(),
    )
    suite.extend(map(_case, (*run.checks, *run.not_run)))
    text = NOT_IN_XML.sub(lambda match: ascii(match[0])[1:-1], tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'.encode()


def _case(check: Check) -> Element:
    case = Element(
        "testcase",
        classname=check.file.removesuffix(".py").replace("/", "."),
        name=check.name,
        time=f"{check.stop - check.start:.3f}",
    )
    if not check.status:
        SubElement(case, "skipped", message=DID_NOT_RUN)
    elif check.status in TAGS:
        outcome = SubElement(case, TAGS[check.status], message=check.message)
        outcome.text = check.trace or check.message
        if check.category:
            outcome.set("type", check.category.value)
    if check.where:
        why = f", because {check.fallback}" if check.fallback else ""
        SubElement(case, "system-out").text = f"Ran on: {check.target}{why}"
    return case
