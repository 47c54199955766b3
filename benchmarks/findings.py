"""Figures with their targets, and how they are written down."""

import json
import os
import platform
import re
from pathlib import Path


def finding(name, value, unit="", *, at_most=None, at_least=None):
    result = {"name": name, "value": float(value), "unit": unit}
    if at_most is not None:
        result |= {"target": f"at most {number(at_most)}", "met": bool(value <= at_most)}
    if at_least is not None:
        result |= {"target": f"at least {number(at_least)}", "met": bool(value >= at_least)}
    return result


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def findings_table(findings):
    verdicts = {None: "", True: "yes", False: "**no**"}
    rows = [
        [
            f["name"],
            f"{number(f['value'])} {f['unit']}".strip(),
            f.get("target", ""),
            verdicts[f.get("met")],
        ]
        for f in findings
    ]
    return table(["Measure", "Result", "Target", "Met"], rows)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()},"
        f" {memory:.0f} GiB, Linux {platform.release()}, Python {platform.python_version()}"
    )


def publish(folder, name, result, quick, preface=""):
    """Writes NAME.json and NAME.md, and prints the latter."""
    result = {"machine": machine(), "quick": quick, **result}
    warning = "**A quick run, at a size whose figures mean nothing.** " if quick else ""
    text = f"## {name}\n\n{warning}{result['machine']}.\n\n{preface}"
    text += findings_table(result["findings"])
    (folder / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
    (folder / f"{name}.md").write_text(text)
    print(text, flush=True)
