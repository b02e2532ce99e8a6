"""Save a random-weight Qwen2.5-VL in the real folder layout: python tests/random_qwen.py FOLDER"""

import json
import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import (
    GenerationConfig,
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen2_5_VLProcessor,
    Qwen2Tokenizer,
    Qwen2VLImageProcessor,
    Qwen2VLVideoProcessor,
)

from fumo_priors.settings import LABELS, ScorerSettings

SYSTEM = "You are a helpful assistant."
TEMPLATE = (
    f"<|im_start|>system\n{SYSTEM}<|im_end|>\n"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def shape(text, vision, mrope_section):
    """From (width, feed-forward width, layers, heads, key heads) and (width, feed-forward, layers, heads)."""
    text_names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": mrope_section}
    return {
        "text": dict(zip(text_names, text, strict=True)) | {"rope_parameters": rope},
        "vision": dict(zip(("hidden_size", "intermediate_size", "depth", "num_heads"), vision, strict=True))
        | {"out_hidden_size": text[0], "fullatt_block_indexes": list(range(vision[2] - 1, 0, -8))},
    }


TINY = shape((64, 128, 2, 2, 1), (64, 128, 2, 2), [4, 6, 6])


def make_tokenizer():
    """Its words are those of our prompts, so that they take about as many tokens as with the real one."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = [*LABELS, ScorerSettings().patch_prompt, ScorerSettings().box_prompt, SYSTEM, "system", "user", "assistant"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(words, trainers.BpeTrainer(vocab_size=800, initial_alphabet=alphabet, show_progress=False))
    trained = json.loads(bpe.to_str())["model"]
    tokenizer = Qwen2Tokenizer(vocab=trained["vocab"], merges=[tuple(merge) for merge in trained["merges"]])
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL})
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def save_random_qwen(folder, sizes=TINY, spread=0.2, device="cpu", dtype=torch.float32):
    """A large `spread` makes a small model's scores differ clearly between patches."""
    tokenizer = make_tokenizer()
    token = tokenizer.convert_tokens_to_ids
    shared = {"initializer_range": spread}
    ends = {"bos_token_id": token("<|endoftext|>"), "eos_token_id": token("<|im_end|>")}
    config = Qwen2_5_VLConfig(
        text_config={"vocab_size": len(tokenizer), "max_position_embeddings": 32768} | ends | shared | sizes["text"],
        vision_config=shared | sizes["vision"],
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = Qwen2_5_VLForConditionalGeneration._from_config(config, dtype=dtype)
    # Like the real one, it is sure to begin with a label: the prompt's last token sets a channel that they all read.
    with torch.no_grad():
        last = tokenizer.encode("assistant\n")[-1]
        model.get_input_embeddings().weight[last, 0] = 1.5 * sizes["text"]["hidden_size"] ** 0.5
        model.lm_head.weight[token(list(LABELS)), 0] = 4
    # The real checkpoint's sampling defaults, which every backend has to override.
    model.generation_config = GenerationConfig(
        do_sample=True, repetition_penalty=1.05, temperature=0.1, top_k=1, top_p=0.001, **ends
    )
    model.save_pretrained(folder)
    Qwen2_5_VLProcessor(
        image_processor=Qwen2VLImageProcessor(min_pixels=3136, max_pixels=12845056),
        tokenizer=tokenizer,
        video_processor=Qwen2VLVideoProcessor(),
        chat_template=TEMPLATE,
    ).save_pretrained(folder)


if __name__ == "__main__":
    save_random_qwen(sys.argv[1])
