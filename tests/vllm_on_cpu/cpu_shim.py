"""Plain-torch versions of the compiled CPU operations that vLLM's CUDA wheel lacks.

The scheduler, the models, the logprob code and the server stay vLLM's own. This patches internals of exactly
vLLM 0.33, so it is for tests and benchmarks only. `engine.toml` and `environment.sh` beside it switch it on.
"""

import torch
from torch.nn import functional as F
from vllm.v1.attention.backends.cpu_attn import ops
from vllm.v1.worker.cpu_worker import CPUWorker


def compute_slots(query_starts, positions, block_table, slots, block_size):
    lengths = query_starts.long().diff()
    requests = torch.repeat_interleave(torch.arange(len(lengths)), lengths)
    positions = positions[: len(requests)]
    blocks = block_table[requests, positions // block_size].long()
    slots[: len(requests)] = blocks * block_size + positions % block_size


def cache_keys_and_values(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are (blocks, heads, block size, head width)."""
    block_size = key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    assert options["causal"] and options["sliding_window"] in (-1, (-1, -1)) and not options["softcap"]
    assert options["alibi_slopes"] is None and options["s_aux"] is None
    starts, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        start, end = starts[request : request + 2]
        blocks = block_table[request, : -(-length // block_size)].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for cache in (key_cache, value_cache)
        )
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        queries = query[start:end].transpose(0, 1)[None]
        attended = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        output[start:end] = attended[0].transpose(0, 1)


def sample(logits, seeds):
    noise = [
        torch.empty_like(row).exponential_(generator=torch.Generator().manual_seed(int(seed)))
        for row, seed in zip(logits, seeds, strict=False)
    ]
    return (logits - torch.stack(noise).log()).argmax(-1)


torch.ops._C.fused_gumbel_argmax = sample
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = compute_slots
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = cache_keys_and_values
ops.cpu_attention_with_kv_cache = attend


class Worker(CPUWorker):
    """Naming this class makes each of vLLM's worker processes import the module."""
