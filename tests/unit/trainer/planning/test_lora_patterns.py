"""Settings that PEFT reads as regular expressions."""

import json

import pytest

from slurmtune_trainer.core.errors import InputError
from support.stages import Stages

PATTERNS = {
    "target_modules": "*_proj",
    "exclude_modules": "layers.(0",
    "rank_pattern": {"q_proj": 2, "[kv_proj": 4},
    "alpha_pattern": {"(?i)Q_PROJ": 4},
    "modules_to_save": ["norm", "lm_head)"],
    "layers_pattern": "layers[",
}


@pytest.mark.parametrize("field", PATTERNS)
def test_a_bad_pattern_is_named_with_its_field(tmp_path, model, alpaca, field):
    needed = {"layers_to_transform": [0], "target_modules": ["q_proj"]} if field == "layers_pattern" else {}
    with pytest.raises(InputError, match=f"lora.overrides: {field} has .* no valid regular expression") as raised:
        Stages(tmp_path, model, alpaca, lora={"overrides": needed | {field: PATTERNS[field]}}).run("prepare")
    assert raised.value.reason == "InvalidLora"


@pytest.mark.parametrize("overrides", [{"rank_pattern": ["q_proj"]}, {"target_modules": "q{99999999999999999999}"}])
def test_other_settings_that_peft_trips_over_are_refused(tmp_path, model, alpaca, overrides):
    with pytest.raises(InputError, match="PEFT refuses"):
        Stages(tmp_path, model, alpaca, lora={"overrides": overrides}).run("prepare")


def test_a_bad_pattern_in_an_earlier_adapter_is_named(tmp_path, model, alpaca):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "target_modules": "*_proj"}))
    with pytest.raises(InputError, match=r"adapter_config\.json of .*target_modules has '\*_proj'"):
        Stages(tmp_path, {"source": str(model), "adapter": str(tmp_path)}, alpaca).run("prepare")
