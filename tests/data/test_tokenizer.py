"""Loading a model's tokenizer."""

import json

from forge.data.tokenizer import load_tokenizer
from tests import tiny


def test_the_tokenizer_of_a_remote_model_with_scaled_rope_loads_without_its_code(tmp_path):
    tiny.save_model("llama", tmp_path)
    wanted = load_tokenizer(str(tmp_path)).encode("w7 w8")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}, "rope_theta": 1e4}
    config["rope_scaling"] = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_tokenizer(str(tmp_path)).encode("w7 w8") == wanted
