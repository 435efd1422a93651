"""Writing whole models: trained, merged or random. Their weights pass through files, so no host must hold them."""

import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.initialization import no_init_weights

from slurmtune_api.recipe import Recipe
from slurmtune_trainer.adapters import load_adapter
from slurmtune_trainer.data.store import Tokens
from slurmtune_trainer.models import from_config, load_weights, read_config

_SHARD_SIZE = "4GB"


def on_disk(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """A copy in a nameless file, which the kernel can drop from memory."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def stored_dtype(config: PreTrainedConfig) -> torch.dtype:
    return config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32


def save_whole(weights: Mapping[str, torch.Tensor], dtype: torch.dtype, like: Path, recipe: Recipe, to: Path) -> None:
    """`like` is the model whose config they fit."""
    with torch.device("meta"):
        empty = from_config(read_config(like, recipe), recipe, dtype)
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name in weights.keys() - empty.all_tied_weights_keys.keys():
        layers[re.sub(r"(\.\d+)\..*", r"\1", name)][name] = weights[name]
    # Into the published layout layer by layer: all at once, the copies of fused experts would fill the host.
    to.mkdir(exist_ok=True)
    published = {}
    for _, layer in sorted(layers.items()):
        unchanged = set(map(id, layer.values()))
        for name, weight in revert_weight_conversion(empty, layer).items():
            published[name] = weight if id(weight) in unchanged else on_disk(weight, to)
    empty.save_pretrained(to, state_dict=published, max_shard_size=_SHARD_SIZE, save_original_format=False)
    for pattern in ("*processor*.json", "*.py", "generation_config.json"):
        for path in like.glob(pattern):
            shutil.copyfile(path, to / path.name)


def write_merged(model: Path, adapter: Path, recipe: Recipe, to: Path, *, in_16_bits: bool) -> None:
    """Into the weights as they were published, also for an adapter that was trained on their 4-bit form."""
    to.mkdir()
    base = _kept_on_disk(load_weights(model, recipe, dtype="auto"), to)
    dtype = torch.bfloat16 if in_16_bits and base.dtype.itemsize > 2 else base.dtype
    merged = load_adapter(base, adapter).merge_and_unload()
    weights = {
        name: on_disk(weight.to(dtype), to) if weight.dtype == base.dtype != dtype else weight
        for name, weight in merged.state_dict().items()
    }
    save_whole(weights, dtype, model, recipe, to)


def write_random(like: Path, recipe: Recipe, to: Path) -> None:
    to.mkdir()
    config = read_config(like, recipe)
    with no_init_weights():
        model = _kept_on_disk(from_config(config, recipe, stored_dtype(config)), to)
    torch.manual_seed(recipe.training.seed)
    model.init_weights()
    save_whole(model.state_dict(), model.dtype, like, recipe, to)


def complete(folder: Path, base: Path, tokens: Tokens) -> None:
    """Add the tokenizer and template of training, and have generation stop at the token that training taught."""
    shutil.copytree(tokens.tokenizer_folder, folder, dirs_exist_ok=True)
    write_end_tokens(folder, base, tokens.contents.stop_token_id)
    for path in folder.glob("*.safetensors"):  # safetensors writes for the owner alone, whatever the umask
        shutil.copymode(folder / "generation_config.json", path)


def write_end_tokens(folder: Path, base: Path, taught: int) -> None:
    has_own = (base / "generation_config.json").exists()
    generation = GenerationConfig.from_pretrained(base) if has_own else GenerationConfig()
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    generation.eos_token_id = [*dict.fromkeys(end for end in [taught, *ends] if end is not None)]
    generation._from_model_config = False  # or Transformers would rebuild it from the model's config
    generation.to_json_file(folder / "generation_config.json")


def _kept_on_disk(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    for weight in model.parameters():
        weight.data = on_disk(weight.data, folder)
    return model
