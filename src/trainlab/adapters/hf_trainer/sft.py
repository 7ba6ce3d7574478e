"""Read what TRL's SFTTrainer did to the rows in its constructor."""

from transformers import Trainer

from trainlab.facts.chat import Preparation


def preparation_of(trainer: Trainer) -> Preparation | None:
    """None for another trainer, and for one that was told to leave the rows alone."""
    args = trainer.args
    if not hasattr(args, "packing") or not hasattr(args, "dataset_text_field"):
        return None
    if (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset"):
        return None
    # Before it had strategies, TRL packed as "wrapped" does. It has called "bfd" "ffd".
    strategy = getattr(args, "packing_strategy", "wrapped") if args.packing else None
    return Preparation(
        max_length=getattr(args, "max_length", None) or getattr(args, "max_seq_length", None),
        spills=strategy not in (None, "bfd", "ffd"),
        drops=not args.packing,
        by_template=getattr(args, "assistant_only_loss", False),
        lengths_column="seq_lengths" if args.packing else None,
    )
