"""The config schema, and loading a config from YAML with overrides."""

from voc_fv.config.loading import list_bundled_configs, load_config, parse_settings
from voc_fv.config.overrides import expand_sweep_grid, format_overrides
from voc_fv.config.schema import Channel, Config
