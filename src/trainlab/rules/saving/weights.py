"""A saved file holds the weights that its config calls for."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.finding import Finding
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted, listed

AFTER = ("saving.outputs",)

SAVED_WEIGHTS_DO_NOT_FIT = Code("saved-weights-do-not-fit")
FOLDER_HOLDS_TWO_SAVES = Code("folder-holds-two-saves")
ADAPTER_FILE_INCOMPLETE = Code("adapter-file-incomplete")


@rule(
    "the class in the saved config has a place for each saved weight",
    needs=lambda facts: facts.saved_model and facts.saved_model.architecture,
)
def weights_have_places(facts: Facts) -> Iterator[Finding]:
    if not (saved := facts.saved_model):
        return
    folder, loader = saved.path.name, f"{saved.architecture}.from_pretrained"
    unfilled = f"It initialises {listed(saved.unfilled, 3)} at random." if saved.unfilled else None
    fix = Edit(
        "Build the model as it was built for training, and load the file into it with "
        "load_state_dict. To load it with from_pretrained, make the change in a subclass or in "
        "the config."
    )
    if saved.unplaced:
        message = f"{loader} has no place for {listed(saved.unplaced, 3)} in {folder}"
        effect = "The model was changed after it was built, and loading discards these weights."
        yield finding("warning", SAVED_WEIGHTS_DO_NOT_FIT, message, effect, unfilled, fix=fix)
    elif saved.misshapen:
        name, (ours, theirs) = next(iter(saved.misshapen.items()))
        message = f"{name} is {ours} in {folder}, whose config.json builds it as {theirs}"
        effect = f"One was changed without the other, so {loader} raises a size mismatch."
        fix = Edit("Pass the size that was trained to from_pretrained, as with num_labels=.")
        yield finding("warning", SAVED_WEIGHTS_DO_NOT_FIT, message, effect, fix=fix)
    elif saved.unfilled:
        message = f"{folder} lacks {counted(len(saved.unfilled), 'weight')} that {loader} needs"
        yield finding("warning", SAVED_WEIGHTS_DO_NOT_FIT, message, unfilled, fix=fix)


@rule("the saved model's folder holds one save", needs=lambda facts: facts.saved_model)
def one_save(facts: Facts) -> Iterator[Finding]:
    if not (saved := facts.saved_model):
        return
    if saved.beside_adapter:
        yield finding(
            "warning",
            FOLDER_HOLDS_TWO_SAVES,
            f"{saved.path.name} holds both a whole model and an adapter",
            "from_pretrained sees adapter_config.json, and loads the adapter too. If the model was "
            "saved after merging, it is not loaded as it was saved.",
            fix=Edit("Keep the merged model and the adapter in folders of their own."),
        )
    if saved.hides_shards:
        yield finding(
            "warning",
            FOLDER_HOLDS_TWO_SAVES,
            f"{saved.path.name} holds both model.safetensors and the shards of another save",
            "from_pretrained loads model.safetensors, even if the shards are newer.",
            fix=Edit("Move the older of the two saves out of the folder."),
        )


@rule(
    "the saved adapter holds trained weights",
    needs=lambda facts: facts.saved_model and facts.saved_model.adapter,
)
def adapter_is_whole(facts: Facts) -> Iterator[Finding]:
    if not ((saved := facts.saved_model) and (adapter := saved.adapter)):
        return
    file = f"the adapter's file in {saved.path.name}"
    if not adapter.tensors or adapter.missing:
        holds = f"has no values for {listed(adapter.missing, 2)}" if adapter.tensors else "is empty"
        yield finding(
            "error",
            ADAPTER_FILE_INCOMPLETE,
            f"{file} {holds}",
            "Loading raises, or leaves those weights untrained. This comes of saving a compiled "
            "or sharded model, or of replacing state_dict with get_peft_model_state_dict, which "
            "save_pretrained then applies a second time.",
            fix=Edit("Use an earlier checkpoint, or save again from the bare, whole model."),
        )
    elif adapter.wrapped_twice:
        yield finding(
            "warning",
            ADAPTER_FILE_INCOMPLETE,
            f"the keys of {file} start with 'base_model.model.' twice",
            "get_peft_model was applied twice. Loading matches none of these keys, and leaves the "
            "adapter untrained.",
            fix=Edit("Take one 'base_model.model.' off each key, and save the file again."),
        )
    elif adapter.untrained:
        yield finding(
            "warning",
            ADAPTER_FILE_INCOMPLETE,
            f"every lora_B in {file} is zero, so the adapter changes nothing",
            "That is how LoRA starts. It was saved before training, or it is not the adapter that "
            "was trained.",
            fix=Edit("Save the model that the trainer holds, after it has trained."),
        )
