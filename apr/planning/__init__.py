"""The plan stage: choosing each tensor's type, without reading any weights."""
