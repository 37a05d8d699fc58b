"""Each configuration error that suggests a setting is resolved by that setting."""

import re

import pytest

from voc_fv.config import load_config
from voc_fv.errors import ConfigError

DIRICHLET = "encoder={kind: dirichlet}"
PROBABILITIES = "descriptor={kind: precomputed, probabilities: true}"


@pytest.mark.parametrize(
    ("config", "overrides", "message", "suggested_overrides"),
    [
        ("demo", ["pca.dim=200"], "pca: null", ["pca=null"]),
        ("demo", [DIRICHLET], "pca: null with", ["pca=null", PROBABILITIES]),
        ("demo", [DIRICHLET], "pca: null with", ["pca=null", "descriptor={kind: network, output: probabilities}"]),
        ("demo", [DIRICHLET, PROBABILITIES, "append=[scale]"], "pca: null and append: []", ["pca=null", "append=[]"]),
        ("demo", ["vocabulary.samples=5"], "at least 49", ["vocabulary.samples=49"]),
        ("demo", ["image.min_side=600"], "at most image.max_side, 512", ["image.min_side=512"]),
        ("demo", ["image.value_range=[9, 1]"], "[0, 4095]", ["image.value_range=[0, 4095]"]),
        ("demo", ["descriptor.mirror=true"], "such as 8", ["descriptor.orientations=8"]),
    ],
)
def test_suggested_setting_resolves_the_error(config, overrides, message, suggested_overrides):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load_config(config, overrides)
    load_config(config, [*overrides, *suggested_overrides])
