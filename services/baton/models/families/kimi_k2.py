"""Kimi K2, which has the architecture of DeepSeek V3."""

from baton.models.families import deepseek_v3

DEFAULTS = deepseek_v3.DEFAULTS

build = deepseek_v3.build
find_mtp = deepseek_v3.find_mtp
