"""Probes and rules are found, and ordered by what they declare."""

import pytest

from trainlab.engine import probing, registry
from trainlab.facts.error_messages import read_message
from trainlab.probes.probe import probe
from trainlab.rules.rule import Code


def giving(name, *needs):
    return probe(name, needs=needs)(lambda *_: None)


def test_a_probe_runs_after_those_that_it_needs():
    ordered = probing.in_order([giving("c", "b", "a"), giving("b", "a"), giving("a")])
    assert [each.gives for each in ordered] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("probes", "error"),
    [
        ([giving("a", "b")], "No probe gives 'b'"),
        ([giving("a"), giving("a")], "Two probes give 'a'"),
        ([giving("a", "b"), giving("b", "a")], "cycle"),
    ],
)
def test_probes_that_cannot_be_ordered(probes, error):
    with pytest.raises(ValueError, match=error):
        probing.in_order(probes)


def test_causes_come_before_their_consequences_in_whatever_order_rules_are_found():
    families = [x.find.__module__.split(".")[2] for x in registry.in_order(registry.RULES[::-1])]
    assert list(dict.fromkeys(families))[:8] == [
        "devices",
        "batches",
        "tables",
        "losses",
        "chat",
        "batching",
        "objectives",
        "gradients",
    ]


def test_a_code_is_declared_once():
    with pytest.raises(ValueError, match="'twice' is declared twice"):
        registry.by_name([Code("twice"), Code("twice")])


def test_an_errors_message_is_read_into_values():
    message = read_message("Net.forward() got an unexpected keyword argument 'idx'")
    assert (message.refused_by, message.refused_keyword) == ("forward", "idx")
    assert read_message("Target -1 is out of bounds.").bad_target == -1
    assert read_message("the metadata of a spinning listener").topics == set()
