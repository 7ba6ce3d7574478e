"""Print the table. Name parts to run only those: `python -m benchmarks scanning views`."""

import sys

from benchmarks.measure import in_new_process, rows_of

PARTS = (
    "scanning",
    "overlap",
    "checking",
    "chatting",
    "sandboxing",
    "watching",
    "observing",
    "importing",
    "views",
    "course",
)

print("| work | against | measured | limit |\n| --- | --- | --- | --- |")
missed = False
for part in sys.argv[1:] or PARTS:
    for row in in_new_process(rows_of, part):
        print(row, flush=True)
        missed |= row.missed
sys.exit(missed)
