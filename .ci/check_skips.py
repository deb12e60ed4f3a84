"""Fail if pytest's JUnit report holds a skipped test, unless the test needs a GPU."""

import ast
import sys
from xml.etree import ElementTree

ALLOWED_REASON = "needs a GPU"


def reason_of(skipped: ElementTree.Element) -> str:
    message = skipped.get("message", "")
    if message == "collection skipped":
        # A whole module's reason is only in the text: (path, line, "Skipped: reason").
        return ast.literal_eval(skipped.text or "")[2].removeprefix("Skipped: ")
    return message


def main(report: str) -> None:
    cases = list(ElementTree.parse(report).iter("testcase"))
    if not cases:
        sys.exit("No tests ran.")
    refused = [
        f"  {case.get('classname')}::{case.get('name')}: {reason_of(skipped)}"
        for case in cases
        for skipped in case.iter("skipped")
        if not reason_of(skipped).startswith(ALLOWED_REASON)
    ]
    if refused:
        sys.exit("\n".join([f"Only a test that {ALLOWED_REASON} may be skipped, but these were:", *refused]))


if __name__ == "__main__":
    main(sys.argv[1])
