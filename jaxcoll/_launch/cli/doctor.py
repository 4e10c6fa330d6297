"""Check this installation: say what it finds, then run and verify each collective."""

import argparse
import contextlib
import json
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, cast

import jax

import jaxcoll
from jaxcoll import _log
from jaxcoll._joining import launchers
from jaxcoll._launch.cli import beside_lax, groups, stress, survey, trials
from jaxcoll._launch.cli.groups import Subject
from jaxcoll._launch.cli.report import Report, size_text, text
from jaxcoll._runtime.setup import is_cuda

_CPU_DEVICES = 4
_ADVICE = {
    "host": "Try `jaxcoll doctor` by itself, and compare the versions on all ranks.",
    "mpi": "Check that the MPI library above is the one that belongs to the launcher.",
    "direct": "JAXCOLL_TRANSPORT=nccl does without peer access. Check IOMMU and PCIe ACS settings.",
    "nccl": "Run it again with NCCL_DEBUG=WARN, which makes NCCL say what it could not do.",
}
_GENERAL_ADVICE = "Run it again with JAXCOLL_LOG=debug, and report the whole output."
_CPU_REASONS = {"host": "the ranks are on one host", "mpi": "the ranks are on several hosts"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--thorough",
        action="store_true",
        help="also stress every kernel, and time the collectives beside lax's: about a minute more",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to wait for other ranks (default: 60)",
    )


def main(options: argparse.Namespace) -> int:
    visit = _Visit(options)
    with visit.faults_noted("starting", _GENERAL_ADVICE), visit.log_noted():
        jaxcoll.configure(timeout=options.timeout)
        if launcher := launchers.find_launcher():
            visit.report["launcher"] = launcher.name
            visit.examine_job(groups.join_with_jax(launcher.meet) if options.thorough else None)
        else:
            visit.examine_process()
    return visit.conclude()


class _Visit:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._world: jaxcoll.Communicator | None = None
        # Gloo and NCCL print to the standard output, which is kept for the report.
        self._output = os.dup(1)
        os.dup2(2, 1)
        self.report: Report = {"versions": survey.versions(), "variables": survey.variables()}
        self.report |= {key: [] for key in ("hosts", "transports", "groups", "notes", "faults")}

    def examine_process(self) -> None:
        with contextlib.suppress(RuntimeError):  # JAX has started already.
            jax.config.update("jax_num_cpu_devices", _CPU_DEVICES)
        mesh, notes = groups.local_mesh(), self.report["notes"]
        devices = list(cast(jax.sharding.Mesh, mesh.ranks).devices)
        backend = devices[0].platform
        self._survey(devices)
        if mesh.size == 1:
            notes.append("There is one device, so no data crosses between devices.")
        if backend == "cpu" and any("plugin" in name for name in self.report["versions"]):
            notes.append("A JAX plug-in is installed, but JAX uses the CPU.")
        if self._options.thorough:
            notes.append("Messages need processes. To try them, run this under a launcher.")
        setting = jaxcoll.configure()["transport"]
        usual = {"cpu": ["auto"], "gpu": ["auto", "nccl"]}.get(backend, ["xla"])
        for transport in usual if setting == "auto" else [setting]:
            with jaxcoll.configure(transport=cast(Any, transport)):
                if backend == "cpu":
                    self._note_cpu_transport(mesh, "host" if transport == "auto" else transport)
                self._examine(mesh, transport)

    def examine_job(self, world: jaxcoll.Communicator | None) -> None:
        self._world = world = world or jaxcoll.init()
        self._survey([world.device])
        hosts = self._share(survey.host_of(world.device))
        subjects = groups.communicators(world, hosts)
        for subject in subjects if world.device.platform == "cpu" else ():
            self._note_cpu_transport(subject, subject.group.transport)
        if self._options.thorough:
            subjects += groups.meshes(hosts)
        # After an error the ranks may be out of step.
        if all(self._examine(one, getattr(one.group, "transport", "auto")) for one in subjects):
            self._collect_findings()
            if self._options.thorough:
                jax.distributed.shutdown()  # What that logs must not follow the report.
                self._share(None)

    def conclude(self) -> int:
        """Rank 0 prints the report, and so does a process that never learnt its rank."""
        os.dup2(self._output, 1)
        os.close(self._output)
        report = self.report
        report["ok"] = not report["faults"]
        if self._world is None or self._world.rank == 0:
            print(json.dumps(report, indent=2) if self._options.json else text(report), flush=True)
        else:
            for fault in report["faults"]:
                print(f"FAULT {fault}", file=sys.stderr, flush=True)
        return 0 if report["ok"] else 1

    def _share(self, value: Any) -> list[Any]:
        """Every process's."""
        if self._world is None:
            return [value]
        return list(map(json.loads, self._world._share(json.dumps(value).encode())))

    def _survey(self, devices: list[jax.Device]) -> None:
        if is_cuda(devices[0]):
            with self.faults_noted("loading libraries", ""):
                self.report["notes"].append(survey.gpu_libraries())
        self.report["hosts"] = survey.hosts(self._share(survey.process(devices)))
        links = {link for host in self.report["hosts"] for row in host["links"] for link in row}
        if "PCIe" in links and "none" not in links:
            self.report["notes"].append(
                "To try and time the transport direct over PCIe, run this with --thorough and "
                "JAXCOLL_TRANSPORT=direct."
            )

    def _note_cpu_transport(self, subject: Subject, transport: str) -> None:
        chosen = jaxcoll.configure()["transport"] == "auto"
        reason = _CPU_REASONS[transport] if chosen else "it is set"
        self.report["transports"].append(f"{subject.name}: transport {transport}, since {reason}")

    def _examine(self, subject: Subject, transport: str) -> bool:
        """Returns whether it got to the end."""
        setting, where = jaxcoll.configure()["transport"], f"on {subject.name}"
        found: Report = {"name": subject.name, "size": subject.size, "setting": setting}
        found |= {"trials": {}, "stress": [], "times": []}
        self.report["groups"].append(found)
        advice = _ADVICE.get(transport, _GENERAL_ADVICE)
        if self._world is None or self._world.rank == 0:
            print(f"Examining {subject.name}, with transport={setting}.", file=sys.stderr)

        def fault(what: str) -> None:
            self.report["faults"].append(f"{where}, with transport={setting}: {what} {advice}")

        with self.faults_noted(f"{where}, with transport={setting}", advice):
            is_mesh = isinstance(subject.ranks, jax.sharding.Mesh)
            # A job's ranks have tried each op on its communicators.
            for op, microseconds in () if is_mesh and self._world else trials.run(subject.ranks):
                found["trials"][op] = microseconds
                if microseconds is None:
                    fault(f"{op} gave a WRONG result.")
            if not self._options.thorough:
                return True
            for row in stress.run(subject, lambda number: max(self._share(number))):
                if row["wrong"]:
                    fault(f"{_call_text(row)} gave {row['wrong']} WRONG values under stress.")
                found["stress"].append(row | {"wrong": sum(self._share(row["wrong"]))})
            for row in self._watched(beside_lax.run(subject), where) if is_mesh else ():
                if not row["same"]:
                    fault(f"{_call_text(row)} is WRONG, or lax's is: their results differ.")
                found["times"].append(row | {"same": all(self._share(row["same"]))})
            return True
        return False

    def _watched(self, rows: Iterator[Report], where: str) -> Iterator[Report]:
        """`lax`'s collectives have no timeout, and nothing but the end of the process ends one."""
        seconds = min(2 * self._options.timeout, threading.TIMEOUT_MAX)

        def give_up() -> None:
            self.report["faults"].append(
                f"{where}: a collective of lax has not ended in {seconds:g} s. {_ADVICE['nccl']}"
            )
            os._exit(self.conclude())

        while True:
            timer = threading.Timer(seconds, give_up)
            timer.start()
            try:
                row = next(rows, None)
            finally:
                timer.cancel()
            if row is None:
                return
            yield row

    def _collect_findings(self) -> None:
        """Gives every rank the others' faults, so that all exit alike."""
        report, keys = self.report, ("transports", "notes", "faults")
        everyone = self._share({key: report[key] for key in keys})
        for key in ("transports", "notes"):
            report[key] = list(dict.fromkeys(line for one in everyone for line in one[key]))
        ranks: dict[str, list[str]] = {}
        for rank, one in enumerate(everyone):
            for fault in one["faults"]:
                ranks.setdefault(fault, []).append(str(rank))
        report["faults"] = [f"rank {', '.join(own)}: {fault}" for fault, own in ranks.items()]

    @contextlib.contextmanager
    def faults_noted(self, when: str, advice: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report["faults"].append(f"{when}: {type(error).__name__}: {error} {advice}")

    @contextlib.contextmanager
    def log_noted(self) -> Iterator[None]:
        """The log says which transport a group of GPUs has taken, and why."""

        def note(record: logging.LogRecord) -> bool:
            line = record.getMessage()
            is_choice = "transport" in line and not line.startswith("communicator ")
            lines = self.report["transports" if is_choice else "notes"]
            if (is_choice or record.levelno >= logging.WARNING) and line not in lines:
                lines.append(line)
            return record.levelno >= shown

        _log.start()
        level, shown = _log.logger.level, _log.logger.getEffectiveLevel()
        _log.logger.setLevel(logging.DEBUG)
        _log.logger.addFilter(note)
        try:
            yield
        finally:
            _log.logger.removeFilter(note)
            _log.logger.setLevel(level)


def _call_text(row: Report) -> str:
    return f"{row['op']} of {size_text(row['bytes'])}"
