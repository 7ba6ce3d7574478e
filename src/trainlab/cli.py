"""The `trainlab` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import trainlab

FOUND_ERROR = 1
BAD_INPUT = 2  # as argparse exits with


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="trainlab", description="Debug PyTorch and Hugging Face training."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    check = commands.add_parser(
        "check",
        help="diagnose a run from its folder",
        description="Diagnose a run from its folder, which is only read.",
        epilog="Exits with 1 if a finding is an error, and with 2 if the run cannot be read.",
    )
    check.add_argument(
        "run_dir", metavar="RUN_DIR", help="an output folder, a checkpoint or a trainer_state.json"
    )
    form = check.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the report as JSON")
    form.add_argument("--html", metavar="FILE", type=Path, help="also write it as a web page")
    check.set_defaults(command=_check)
    options = parser.parse_args(argv)
    return options.command(options)


def _check(options: argparse.Namespace) -> int:
    # This brings in torch, which `--help` should not wait for.
    from trainlab.subject.run_folder import UnreadableRun, holds_run, locate

    try:
        if not holds_run(path := locate(options.run_dir)):
            raise UnreadableRun(f"{path} holds no checkpoint and no trainer_state.json.")
        report = trainlab.check(run_dir=path)
        if options.html:
            options.html.write_text(report.to_html(), encoding="utf-8")
    except (UnreadableRun, OSError) as error:
        print(f"trainlab: {error}", file=sys.stderr)
        return BAD_INPUT
    print(json.dumps(report.to_dict(), indent=2, allow_nan=False) if options.json else report)
    return 0 if report.ok else FOUND_ERROR
