"""Scores responses with a `transformers` sequence classifier. Each gets the score that it would get alone."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from transformers import AutoModelForSequenceClassification

from forge.config import snapshot
from forge.config.model import importing_code
from forge.data.tokenizer import load_tokenizer
from forge.errors import InputError
from forge.observability import notice, record_metric
from forge.rewards.conversation import Messages, conversation
from forge.rewards.functions import Problem, Response
from forge.rewards.pool import Outcome
from forge.rewards.reward_model import BATCH_TOKENS, RewardModelSpec, has_own_classifier


class _Text(NamedTuple):
    ids: tuple[int, ...]
    types: tuple[int, ...] = ()
    """Which of a pair each token is in, for the models that read that."""


class RewardModel:
    def __init__(self, spec: RewardModelSpec, dtype: str = "float32") -> None:
        """It takes the first visible GPU, and computes in `dtype` there. On a CPU it computes in float32."""
        self.spec, self.device = spec, torch.device("cuda" if torch.cuda.device_count() else "cpu")
        self._tokenizer = tokenizer = load_tokenizer(spec.folder, None, spec.trust_remote_code)
        usual = "chat" if tokenizer.chat_template else "pair" if tokenizer.sep_token else "text"
        self._input = spec.options.input or usual
        if self._input == "chat" and not tokenizer.chat_template:
            raise InputError(f"the reward {spec.name}: options.input=chat, but its tokenizer has no chat template")
        self._model = _load(spec, dtype if self.device.type == "cuda" else "float32").to(self.device)
        self._config = self._model.config.get_text_config()
        self._config.use_cache = False
        self._vocabulary, pad = self._model.get_input_embeddings().weight.shape[0], self._config.pad_token_id
        self._pad = pad if pad is not None and 0 <= pad < self._vocabulary else None
        self._context = min(tokenizer.model_max_length, self._positions())
        self._batch_tokens = BATCH_TOKENS if self._ignores_padding() else 0
        if not self._batch_tokens:
            notice(f"the reward {spec.name} scores one text at a time, as its model's scores depend on their batch")

    def score(self, groups: Sequence[tuple[Problem, Sequence[Response]]]) -> list[list[Outcome]]:
        """Each group's outcomes. Equal texts are scored once, or rounding would give one of them an advantage."""
        texts = [[self._encode(problem, response) for response in responses] for problem, responses in groups]
        distinct = dict.fromkeys(text for own in texts for text in own if isinstance(text, _Text))
        outcomes = {}
        for batch in self._batches(sorted(distinct, key=lambda text: -len(text.ids))):
            record_metric("reward_model/avg_batch_size", len(batch))
            for text, score in zip(batch, self._scores(self._logits(batch)), strict=True):
                outcomes[text] = Outcome(score) if math.isfinite(score) else Outcome(error=f"the model gave {score}")
        return [[outcomes[text] if isinstance(text, _Text) else Outcome(error=text) for text in own] for own in texts]

    def _encode(self, problem: Problem, response: Response) -> _Text | str:
        """The text's tokens, or why it cannot be scored."""
        asked, turns = conversation(problem, response, self.spec.options.reasoning)
        asked = [message for message in asked if self.spec.options.system or message["role"] != "system"]
        tokenizer, parts = self._tokenizer, [_joined(asked), _joined(turns)]
        if self._input == "chat":
            try:
                parts = [tokenizer.apply_chat_template([*asked, *turns], tokenize=False)]
            except (TemplateError, TypeError) as error:
                return f"its chat template refuses the conversation: {error}"
        elif self._input == "text":  # A response goes on from a prompt that is plain text.
            parts = [("" if isinstance(problem.prompt, str) else "\n\n").join(parts)]
        elif self._input == "response":
            parts = parts[1:]
        # After a template, or to text that has a BOS, the tokenizer would add a second.
        is_complete = self._input == "chat" or (tokenizer.bos_token and parts[0].startswith(tokenizer.bos_token))
        encoded = tokenizer(*parts, add_special_tokens=self._input == "pair" or not is_complete, verbose=False)
        if not 0 < len(ids := encoded["input_ids"]) <= self._context:
            return f"the text has {len(ids):,} tokens, and the model reads from 1 to {self._context:,}"
        if max(ids) >= self._vocabulary:
            return f"the text has the token {tokenizer.convert_ids_to_tokens(max(ids))!r}, which the model lacks"
        return _Text(tuple(ids), tuple(encoded.get("token_type_ids", ())))

    def _batches(self, longest_first: list[_Text]) -> Iterator[list[_Text]]:
        while longest_first:
            size = max(1, self._batch_tokens // len(longest_first[0].ids))
            yield longest_first[:size]
            longest_first = longest_first[size:]

    @torch.inference_mode()
    def _logits(self, batch: Sequence[_Text]) -> torch.Tensor:
        """Padding goes on the right, where it moves no position. A decoder reads its last token that is not the pad."""
        pad, longest = self._pad, max(len(text.ids) for text in batch)
        if pad is None:  # Alone, a text is then read at its very last token. So it is with a pad that ends none.
            ends = {text.ids[-1] for text in batch}
            pad = self._config.pad_token_id = next(token for token in count() if token not in ends)

        def padded(rows: list[tuple[int, ...]], value: int) -> torch.Tensor:
            return torch.tensor([row + (value,) * (longest - len(row)) for row in rows], device=self.device)

        inputs = {"attention_mask": padded([(1,) * len(text.ids) for text in batch], 0)}
        inputs |= {"token_type_ids": padded([text.types for text in batch], 0)} if batch[0].types else {}
        return self._model(input_ids=padded([text.ids for text in batch], pad), **inputs).logits.float()

    def _scores(self, logits: torch.Tensor) -> list[float]:
        if self.spec.label is None:
            return logits[:, 0].tolist()
        are_independent = self._model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if are_independent else logits.softmax(-1))[:, self.spec.label].tolist()

    def _positions(self) -> float:
        for name, table in self._model.named_modules():
            if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
                return len(table.weight) - table.padding_idx - 1  # RoBERTa's positions start after its pad id.
        return max(getattr(self._config, "max_position_embeddings", None) or 0, 0) or math.inf

    def _ignores_padding(self) -> bool:
        """LongRoPE follows a batch's longest text, and BART wants as many EOS tokens in each. Others are tried."""
        rope = getattr(self._config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope" or self._model.config.is_encoder_decoder:
            return False
        ids = tuple(range(self._vocabulary // 2, self._vocabulary))[: int(min(32, self._context))]
        short, tolerance = _Text(ids[: len(ids) // 4 + 1]), 1e-4 if self._model.dtype == torch.float32 else 0.1
        return torch.allclose(self._logits([short, _Text(ids)])[0], self._logits([short])[0], tolerance, tolerance)


def _load(spec: RewardModelSpec, dtype: str) -> Any:
    folder = snapshot.model_folder(spec.folder)
    runs_code = spec.trust_remote_code and has_own_classifier(spec.folder)
    try:
        with importing_code(runs_code):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=getattr(torch, dtype), output_loading_info=True, trust_remote_code=runs_code
            )
    except Exception as error:  # A damaged file can give any error.
        raise InputError(f"the reward {spec.name}: the model in {folder} cannot be loaded: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"the reward {spec.name}: {folder} lacks {missing[0]}, so its scores would be random")
    return model.eval()


def _joined(messages: Messages) -> str:
    return "\n\n".join(str(message["content"]) for message in messages if message.get("content"))
