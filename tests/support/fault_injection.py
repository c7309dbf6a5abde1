"""Injects faults into an executor, for tests of `edgeinfer.verify`."""

import dataclasses
import json
import os

from edgeinfer.backends import cpu


def first_fault(report):
    assert not report.ok and str(report).splitlines()[-1].startswith(f"FAILED first at {report.faults[0].op}: ")
    json.dumps(dataclasses.asdict(report), allow_nan=False)
    return report.faults[0]


def miscompile(monkeypatch, label, change):
    """Makes the executor run `change(op)`'s settings for the op with this label. The reference is untouched."""
    lower = cpu.lower

    def lower_with_fault(program, matrices):
        saved = {op: dict(vars(op)) for op in program.ops if op.label == label}
        for op in saved:
            vars(op).update(change(op))
        native = lower(program, matrices)
        for op, fields in saved.items():
            vars(op).update(fields)
        return native

    monkeypatch.setenv("EDGEINFER_CACHE", os.devnull)  # weights calibrated with the fault must not be cached
    monkeypatch.setattr(cpu, "lower", lower_with_fault)
