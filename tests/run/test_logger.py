import re

from forge.run.logger import rounding_warning
from tests import tiny


def test_the_warning_of_a_gap_at_equal_weights_offers_only_keys_that_could_help():
    def offered(has_experts, *overrides):
        return re.findall(r"(\S+)=", rounding_warning(tiny.config(*overrides), has_experts))

    assert offered(False) == ["loss.max_importance_weight"]
    assert offered(True) == ["trainer.router_replay", "loss.max_importance_weight"]
    assert offered(True, "trainer.router_replay=true", "loss.max_importance_weight=2") == []
