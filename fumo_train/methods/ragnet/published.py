"""The RAGNet authors' `pretrain.pth`, on our network."""

from collections.abc import Iterator
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from ..inputs import Images, run_padded
from ..published import Published, checked, read_pth, require_keys
from .network import Ragnet, RagnetConfig

_CONFIG = RagnetConfig((64, 128, 256, 512, 512), (2, 2, 4, 4, 4))


def published_ragnet(file: Path) -> Published:
    return Published([file], lambda: _load(file), lambda photo, _: (photo, {}), _run)


def _run(network: Ragnet, images: Images) -> Images:
    """Untiled, at the photo's own size."""
    return run_padded(network, {"mixed": images["mixed"]})


def _load(file: Path) -> Ragnet:
    with init_empty_weights():
        network = Ragnet(_CONFIG)
    groups, ours = read_pth(file), network.state_dict()
    require_keys(file, {"GR_state", "GT_state"} - groups.keys(), groups.keys() - {"GR_state", "GT_state"})
    theirs = {f"{group}.{key}": value for group, state in groups.items() for key, value in state.items()}
    keys = {f"{our}.{part}": f"{their}.{part}" for our, their in _layers(network) for part in ("weight", "bias")}
    # Their partial convolutions have no bias, which the norm that follows would cancel.
    keys = {our: their for our, their in keys.items() if not their.endswith(".cv.bias")}
    theirs = checked(file, theirs, {their: tuple(ours[our].shape) for our, their in keys.items()})
    state: dict[str, Tensor] = {key: theirs[keys[key]] if key in keys else torch.zeros(ours[key].shape) for key in ours}
    for key in state:  # Theirs works on BGR.
        if key.endswith("encoder.levels.0.0.weight"):
            state[key] = state[key].flip(1)
        elif ".head." in key:
            state[key] = state[key].flip(0)
    network.load_state_dict(state, assign=True)
    return network


def _layers(network: Ragnet) -> Iterator[tuple[str, str]]:
    """Our name and theirs for each layer that has weights."""
    encoders = {"reflection": "GR_state", "mixed": "GT_state.Encoder_I", "guide": "GT_state.Encoder_R"}
    for ours, theirs in encoders.items():
        place = 0  # Theirs is one sequence, with a pooling layer after each level.
        for level, depth in enumerate(_CONFIG.depths):
            for index in range(0, 2 * depth, 2):
                yield f"{ours}_encoder.levels.{level}.{index}", f"{theirs}.encoder.features.{place + index}"
            place += 2 * depth + 1
    yield from (("reflection_decoder.head", "GR_state.outzc.conv"), ("scene_decoder.head", "GT_state.outTc.conv"))
    for number, block in enumerate(network.scene_decoder.blocks):
        plain, guided = (f"{name}_decoder.blocks.{number}" for name in ("reflection", "scene"))
        z, y = f"GR_state.upz{number + 1}", f"GT_state.upy{number + 1}"
        yield from ((f"{plain}.up", f"{z}.up"), (f"{plain}.first", f"{z}.conv.conv.0"))
        yield from ((f"{guided}.up", f"{y}.up"), (f"{guided}.first", f"{y}.cv"))
        yield from ((f"{guided}.mask.{2 * index}", f"{y}.mask_gene.mask_conv{index}") for index in range(2))
        for index, layer in enumerate(block.rest):  # type: ignore[arg-type]
            if not isinstance(layer, nn.ReLU):
                yield f"{plain}.rest.{index}", f"{z}.conv.conv.{index + 1}"
                yield f"{guided}.rest.{index}", f"{y}.conv.conv.{index - 2}" if index else f"{y}.bn"
