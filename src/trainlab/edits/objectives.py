"""Statements that repair a reference model, or the policy that is compared with it."""

from trainlab.edits.edit import Edit
from trainlab.edits.statements import in_function, joined
from trainlab.facts import Facts
from trainlab.facts.objectives import Reference


def copy_as_reference(facts: Facts, reference: Reference) -> Edit:
    if facts.model and facts.model.adapter:
        return Edit("Pass no ref_model: the trainer then switches the adapter off to get one.")
    copy = f"copy.deepcopy({facts.names.model}).eval().requires_grad_(False)"
    if "." not in reference.variable:  # it may be local to a function
        return Edit(f"Make it a copy: {reference.variable} = {copy}")
    return Edit(code=joined("import copy", f"{reference.variable} = {copy}"))


def copy_into_reference(facts: Facts, reference: Reference, *, sure: bool) -> Edit:
    model = facts.model
    if not sure or model is None or model.adapter or model.quantised:
        return Edit("Save the policy as it is now, load it again, and use that as the reference.")
    code = f"{reference.variable}.load_state_dict({facts.names.model}.state_dict())"
    return Edit(code=code, safe=True)


def disable_dropout(facts: Facts) -> Edit:
    body = """
        import torch
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            for name, value in list(vars(module).items()):
                if "drop" in name and isinstance(value, float):
                    setattr(module, name, 0.0)
    """
    advice = "disable_dropout=True covers nn.Dropout. This also covers attention_dropout."
    return Edit(advice, in_function("disable_dropout", body, model=facts.names.model))
