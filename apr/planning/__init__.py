"""The plan stage: choosing each tensor's type. Only a target size reads weights, a few rows of each."""
