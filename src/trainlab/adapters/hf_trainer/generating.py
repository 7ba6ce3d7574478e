"""TRL's trainers that generate completions and score them, as GRPO and RLOO do.

Generating is slow, and a reward function may be too. So a rehearsed step runs the trainer's own
loss on placeholders, and only `TrainerGenerator.generate` has the model write.
"""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import GenerationConfig

from trainlab.adapters.hf_trainer.libraries import comes_from
from trainlab.adapters.objectives import Generated, Reward
from trainlab.facts.objectives import Completion, Sampling
from trainlab.inspection.kinds import name_of
from trainlab.skipping import CannotCheck

_PLACEHOLDER_TOKENS = 4
_OTHER_ENGINES = ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged")
_INTERACTIVE = ("rollout_func", "environment_factories", "tools")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_ALMOST_ZERO = 0.01


class _Scoring(BaseException):
    """Carries the keywords of the reward functions out of the trainer, before it calls one."""


def generates(trainer: Any) -> bool:
    return comes_from(trainer, "trl") and hasattr(trainer, "_generate_and_score_completions")


def require_runnable(trainer: Any) -> None:
    if name := next((x for x in _INTERACTIVE if getattr(trainer, x, None)), None):
        raise CannotCheck(f"a step would call the trainer's {name}, which may act on the outside")
    if trainer.args.world_size > 1:
        raise CannotCheck("a step gathers its rewards from every process")


def uses_of_a_row(trainer: Any) -> int:
    """How often an epoch puts each row into a batch."""
    return trainer.num_generations * trainer.num_iterations if generates(trainer) else 1


def use_placeholders(trainer: Any) -> None:
    """Call this only inside a rehearsal."""
    if trainer.use_vllm:
        _sample_with_transformers(trainer)
    vars(trainer).update({name: False for name in _OTHER_ENGINES if name in vars(trainer)})
    trainer._step, trainer._buffered_inputs = 0, None
    trainer.mask_truncated_completions = False
    trainer.reward_funcs = [_placeholder_rewards] * len(trainer.reward_funcs)
    vocabulary = min(len(_tokenizer(trainer)), len(trainer.model.get_input_embeddings().weight))
    _policy(trainer).generate = functools.partial(_placeholder_ids, vocabulary)


def _placeholder_ids(vocabulary: int, input_ids: torch.Tensor, **_: object) -> torch.Tensor:
    """Each row gets other tokens, or else the gradients of a group would cancel."""
    places = torch.arange(len(input_ids))[:, None] + torch.arange(_PLACEHOLDER_TOKENS)
    ordinary = vocabulary // 2 + places % (vocabulary // 4)  # special tokens lie at either end
    return torch.cat([input_ids, ordinary.to(input_ids.device)], dim=1)


def _placeholder_rewards(completions: Sequence[object], **_: object) -> list[float]:
    return [float(place % 2) for place in range(len(completions))]


def _sample_with_transformers(trainer: Any) -> None:
    """A trainer that was made for vLLM has no settings for `generate`."""
    tokenizer = _tokenizer(trainer)
    trainer.generation_kwargs = {name: getattr(trainer.args, name) for name in _SAMPLING} | {
        "do_sample": trainer.args.temperature > 0,
        "max_new_tokens": trainer.max_completion_length,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": _stop_ids(trainer),
    }
    trainer.generation_config = GenerationConfig(**trainer.generation_kwargs)


def _policy(trainer: Any) -> Any:
    return trainer.accelerator.unwrap_model(trainer.model_wrapped)


def _tokenizer(trainer: Any) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def _stop_ids(trainer: Any) -> list[int]:
    return list(getattr(trainer, "eos_token_ids", [_tokenizer(trainer).eos_token_id]))


class TrainerGenerator:
    """Make it outside a rehearsal, where the trainer has its own functions and settings."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._tokenizer = trainer, _tokenizer(trainer)
        self._functions = list(trainer.reward_funcs)
        self._generate = _policy(trainer).generate

    def sampling(self) -> Sampling:
        trainer, args = self._trainer, self._trainer.args
        given = vars(args) | (getattr(args, "generation_kwargs", None) or {})
        made = getattr(trainer, "generation_config", None)
        names = ("do_sample", "max_new_tokens", *_SAMPLING)
        settings = given if made is None else {name: getattr(made, name) for name in names}
        limit = settings.get("max_new_tokens") or trainer.max_completion_length
        masks = bool(getattr(trainer, "mask_truncated_completions", False))
        return Sampling(trainer.num_generations, limit, masks, _greedy_by(settings))

    def rewards(self) -> list[Reward]:
        weights = self._trainer.reward_weights.tolist()
        names = getattr(self._trainer, "reward_func_names", map(name_of, self._functions))
        return [
            Reward(name, weight, functools.partial(self._score, place), function)
            for place, (name, weight, function) in enumerate(
                zip(names, weights, self._functions, strict=True)
            )
        ]

    def generate(self, batch: Sequence[object], seconds: float, limit: int | None) -> Generated:
        trainer = self._trainer
        # With these the trainer computes no log-probabilities before it scores.
        trainer.beta, trainer.num_iterations, trainer.args.steps_per_generation = 0.0, 1, 1
        trainer.reward_funcs = [_stop_at_scoring] * len(self._functions)
        _policy(trainer).generate = functools.partial(self._bounded, seconds, limit)
        try:
            trainer._generate_and_score_completions(batch)
        except _Scoring as scoring:
            keywords = scoring.args[0]
        else:
            raise CannotCheck("the trainer called no reward function")
        if "completion_ids" not in keywords:
            raise CannotCheck("this version of TRL does not pass the completions' ids on")
        end = self._end_of_turn() if isinstance(keywords["prompts"][0], list) else None
        completions = [self._described(ids, end) for ids in keywords["completion_ids"]]
        interrupted = any(not x.finished and x.tokens != limit for x in completions)
        return Generated(completions, keywords, interrupted)

    def _bounded(
        self, seconds: float, limit: int | None, input_ids: torch.Tensor, **options: Any
    ) -> object:
        """An id or a position beyond its table would cost the user their CUDA context."""
        model = self._trainer.model
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        room = positions - input_ids.shape[1] if positions else None
        if input_ids.max() >= len(model.get_input_embeddings().weight) or (room or 1) < 1:
            raise CannotCheck("a prompt does not fit the model's tables")
        config = self._trainer.generation_config
        config.max_time = seconds
        config.max_new_tokens = min(filter(None, (limit, room)), default=None)
        return self._generate(input_ids=input_ids, **options)

    def _described(self, ids: Sequence[int], end_of_turn: int | None) -> Completion:
        tokenizer, stops = self._tokenizer, _stop_ids(self._trainer)
        finished = ids[-1] in (*stops, tokenizer.pad_token_id)
        passed = tokenizer.decode([end_of_turn]) if end_of_turn in ids[:-1] else None
        text = tokenizer.decode([x for x in ids if x not in (*stops, tokenizer.pad_token_id)])
        return Completion(text, len(ids), finished, passed)

    def _end_of_turn(self) -> int | None:
        """The first added token that the chat template puts after an answer."""
        answer = "the answer"
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
        text = self._trainer.processing_class.apply_chat_template(turns, tokenize=False)
        after = self._tokenizer.encode(text.rpartition(answer)[2], add_special_tokens=False)
        added = self._tokenizer.added_tokens_decoder
        return next((x for x in after if x in added and added[x].special), None)

    def _score(self, place: int, **keywords: Any) -> object:
        function = self._functions[place]
        if isinstance(function, nn.Module):
            return self._score_with_model(place, keywords)
        result = function(**keywords)
        if not inspect.iscoroutine(result):
            return result
        try:  # the trainer's event loop is on another thread, and so outside the sandbox
            result.send(None)
        except StopIteration as returned:
            return returned.value
        except RuntimeError:  # there is no running loop
            pass
        result.close()
        raise CannotCheck("it waits for something on an event loop")

    def _score_with_model(self, place: int, keywords: Mapping[str, Any]) -> list[float]:
        """The trainer renders the conversations for a reward model."""
        trainer = self._trainer
        trainer.reward_funcs = [_placeholder_rewards] * len(self._functions)
        trainer.reward_funcs[place] = self._functions[place]
        for module in self._functions[place].modules():
            if type(module) is nn.Embedding:  # a subclass may take other things than ids
                module.register_forward_pre_hook(_require_rows)
        parts = [keywords[name] for name in ("prompts", "completions", "completion_ids")]
        rows = [{"prompt": prompt} for prompt in parts[0]]
        return trainer._calculate_rewards(rows, *parts)[:, place].tolist()


def _require_rows(table: nn.Embedding, args: tuple[Any, ...]) -> None:
    """Raise as a CPU does, where a GPU would assert."""
    if args and args[0].max() >= table.num_embeddings:
        raise IndexError(f"id {int(args[0].max()):,} has no row in {table}")


def _stop_at_scoring(**keywords: object) -> NoReturn:
    raise _Scoring(keywords)


def _greedy_by(settings: Mapping[str, Any]) -> str | None:
    leaves_one_choice = {
        "do_sample": lambda value: not value,
        "top_k": lambda value: value == 1,
        "temperature": lambda value: value <= _ALMOST_ZERO,
        "top_p": lambda value: value <= _ALMOST_ZERO,
        "min_p": lambda value: value >= 1,
    }
    for name, is_greedy in leaves_one_choice.items():
        if (value := settings.get(name)) is not None and is_greedy(value):
            return f"{name}={value}"
    return None
