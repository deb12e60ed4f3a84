"""Print the conformance table: python -m tests.conformance [--device NAME]... [--match TEXT]"""

import argparse
from collections import Counter

from tests.conformance.cases import node_cases
from tests.conformance.runner import on_aionn, ort_alone, passed, reference_alone, run_cases
from tests.conformance.verdicts import Verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", action="append", help="load with this device, and with fallback")
    parser.add_argument("--match", default="", help="only the cases with this in their name")
    arguments = parser.parse_args()
    cases = [case for case in node_cases() if arguments.match in case.name]
    runtimes = {
        "ONNX Runtime": ort_alone,
        "onnx.reference": reference_alone,
        "aionn": on_aionn(devices=arguments.device, fallback=True),
    }
    results = {name: run_cases(runtime, cases, isolated=True) for name, runtime in runtimes.items()}
    for name, result in results["aionn"].items():
        if result.verdict is not Verdict.PASS:
            print(f"{result.verdict.value:9}{name} {result.detail}")
    print(f"\n{len(cases)} cases".ljust(17), *(f"{verdict.value:>9}" for verdict in Verdict))
    for name, found in results.items():
        counts = Counter(result.verdict for result in found.values())
        print(f"{name:16}", *(f"{counts[verdict]:9}" for verdict in Verdict))
    either = passed(results["ONNX Runtime"]) | passed(results["onnx.reference"])
    print(f"aionn passes {len(either & passed(results['aionn']))} of the {len(either)} that either passes.")


if __name__ == "__main__":
    main()
