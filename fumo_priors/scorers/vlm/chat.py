"""A local model's processor and chat template."""

import functools

from transformers import AutoProcessor

from .backend import Messages, conversation, label_token_ids


class Chat:
    def __init__(self, folder: str) -> None:
        self.processor = AutoProcessor.from_pretrained(folder)
        self.label_ids = label_token_ids(lambda *chat: self._tokenize(self._render(*chat)))
        self.text = functools.lru_cache(maxsize=256)(self._text)
        self.token_ids = functools.lru_cache(maxsize=256)(lambda prompt: self._tokenize(self.text(prompt)))

    def _text(self, prompt: str) -> str:
        """The whole input for one image followed by `prompt`."""
        return self._render(conversation(prompt, {"type": "image"}), True)

    def _render(self, messages: Messages, add_generation_prompt: bool) -> str:
        return str(self.processor.apply_chat_template(messages, add_generation_prompt=add_generation_prompt))

    def _tokenize(self, text: str) -> list[int]:
        return list(self.processor.tokenizer.encode(text, add_special_tokens=False))
