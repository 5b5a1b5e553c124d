"""Why a stored run may not be what the same command would give today."""

import functools
from typing import Literal, NamedTuple

from harness.running import machine
from harness.running.checkout import Checkout
from harness.running.executors import Executor
from harness.running.inputs import counts_unseen, file_state, variable_states
from harness.running.trace import Trace
from harness.store.manifest import Manifest


class Doubt(NamedTuple):
    """Runs with equal doubts ran under the same conditions, so one of them can speak for all."""

    kind: Literal["code", "setup", "packages", "hardware", "variable", "file", "untraced"]
    name: str = ""
    was: object = None


class Conditions:
    """Today's, for one checkout."""

    def __init__(self, checkout: Checkout, executor: Executor) -> None:
        self.checkout, self.executor = checkout, executor
        self.variables, self.all_variables = variable_states(), machine.variables_hash()
        self.file_state = functools.cache(lambda name: file_state(checkout.layout.locate(name)))
        self.by_trace: dict[str | None, list[Doubt]] = {}

    def doubts(self, run: Manifest) -> tuple[Doubt, ...]:
        checkout, found = self.checkout, []
        # Only a trace can say that the run read none of the ignored files that differ.
        is_same_program = run.succeeded and run.trace and run.program == checkout.program
        if run.code != checkout.snapshot.code and not is_same_program:
            found.append(Doubt("code", run.describe or "", run.program or run.code))
        if run.scripts != checkout.scripts:
            found.append(Doubt("file", ", ".join(checkout.outside_scripts), run.scripts))
        if run.setup != checkout.setup:
            found.append(Doubt("setup", was=run.setup))
        found += [
            Doubt("packages", name, run.packages.get(name))
            for name in sorted(run.packages | checkout.packages)
            if str(run.packages.get(name)) != str(checkout.packages.get(name))
        ]
        if run.imports not in (None, checkout.imports):
            found.append(Doubt("packages", "the folders on Python's path", run.imports))
        if run.hardware and not self.executor.ran_on_our_hardware(run):
            found.append(Doubt("hardware", was=str(machine.kind(run.hardware))))
        if run.variables not in (None, self.all_variables):
            found.append(Doubt("variable", "those of a launch with --tag", run.variables))
        if run.succeeded:
            if run.trace not in self.by_trace:
                self.by_trace[run.trace] = self._changed_inputs(
                    Trace.named(run.trace, checkout.store)
                )
            found += self.by_trace[run.trace]
        return tuple(found)

    def _changed_inputs(self, trace: Trace | None) -> list[Doubt]:
        if not trace or not trace.is_complete:
            return [Doubt("untraced")]
        unseen = {name for name in self.variables if counts_unseen(name, trace.every_variable)}
        names = (trace.variables.keys() | unseen) - self.checkout.suite.variables.keys()
        return [
            Doubt("variable", name, trace.variables.get(name))
            for name in sorted(names)
            if trace.variables.get(name) != self.variables.get(name)
        ] + [
            Doubt("file", name, state)
            for name, state in trace.files.items()
            if state != self.file_state(name)
        ]
