"""The published JSON schema of a config."""

import json

from jsonschema import Draft7Validator

from tests import ROOT

PUBLISHED = (ROOT / "configs/schema.json").read_text(encoding="utf-8")

VALIDATOR = Draft7Validator(json.loads(PUBLISHED))
