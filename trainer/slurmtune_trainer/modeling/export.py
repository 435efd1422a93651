"""Saves full models: trained or random. Weights are memory-mapped, so they need not fit in host memory."""

import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle
from transformers import GenerationConfig, PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.data.store import TokenizedData
from slurmtune_trainer.modeling.loading import from_config, quantization_of, read_config

_SHARD_SIZE = "4GB"


def on_disk(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """A copy that is memory-mapped from an unlinked file, so the kernel can page it out."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def stored_dtype(config: PreTrainedConfig) -> torch.dtype:
    """For a quantized checkpoint, what it is dequantized to."""
    if isinstance(config.dtype, torch.dtype):
        return config.dtype
    return torch.bfloat16 if quantization_of(config) else torch.float32


def save_whole(weights: Mapping[str, torch.Tensor], dtype: torch.dtype, like: Path, recipe: Recipe, to: Path) -> None:
    """`like` is the folder of the model whose config the weights fit."""
    with torch.device("meta"):
        empty = from_config(read_config(like, recipe), recipe, dtype)
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name in weights.keys() - empty.all_tied_weights_keys.keys():
        layers[re.sub(r"(\.\d+)\..*", r"\1", name)][name] = weights[name]
    # Back to the Hub's checkpoint format, layer by layer: at once, the copies of fused experts would fill host memory.
    to.mkdir(exist_ok=True)
    published = {}
    for _, layer in sorted(layers.items()):
        unchanged = set(map(id, layer.values()))
        for name, weight in revert_weight_conversion(empty, layer).items():
            published[name] = weight if id(weight) in unchanged else on_disk(weight, to)
    empty.save_pretrained(to, state_dict=published, max_shard_size=_SHARD_SIZE, save_original_format=False)
    copy_settings(like, to)


def copy_settings(like: Path, to: Path) -> None:
    for pattern in ("*processor*.json", "*.py", "generation_config.json"):
        for path in like.glob(pattern):
            shutil.copyfile(path, to / path.name)


def write_random(like: Path, recipe: Recipe, to: Path) -> None:
    to.mkdir()
    config = read_config(like, recipe)
    with no_init_weights(), _offloading(to):
        model = from_config(config, recipe, stored_dtype(config))
    torch.manual_seed(recipe.training.seed)
    model.init_weights()
    save_whole(model.state_dict(), model.dtype, like, recipe, to)


def complete(folder: Path, base: Path, tokens: TokenizedData) -> None:
    """Add the tokenizer and template of training, and have generation stop at the token that training taught."""
    shutil.copytree(tokens.tokenizer_folder, folder, dirs_exist_ok=True)
    write_end_tokens(folder, base, tokens.contents.stop_token_id)
    for path in folder.glob("*.safetensors"):  # safetensors writes for the owner alone, whatever the umask
        shutil.copymode(folder / "generation_config.json", path)


def write_end_tokens(folder: Path, base: Path, stop_token_id: int) -> None:
    has_config = (base / "generation_config.json").exists()
    generation = GenerationConfig.from_pretrained(base) if has_config else GenerationConfig()
    eos_ids = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    generation.eos_token_id = [*dict.fromkeys(end for end in [stop_token_id, *eos_ids] if end is not None)]
    generation._from_model_config = False  # or Transformers would rebuild it from the model's config
    generation.to_json_file(folder / "generation_config.json")


def _offloading(folder: Path) -> RemovableHandle:
    """Moves each weight to disk as it is made: together they would fill host memory."""

    def offload(_: torch.nn.Module, __: str, weight: torch.nn.Parameter) -> None:
        if not weight.is_meta and weight.numel():
            weight.data = on_disk(weight.data, folder)

    return register_module_parameter_registration_hook(offload)
