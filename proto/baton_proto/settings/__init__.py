"""Every setting, declared once: the flags, the variables and the reference page come from here."""

from baton_proto.settings.objects import EVICTION_KEYS, EvictionPolicy, parse_eviction_config
from baton_proto.settings.planner import PlannerSettings, PlanningSettings
from baton_proto.settings.process import DEFAULT_PORT, ProcessSettings
from baton_proto.settings.router import FrontSettings, RouterSettings, router_default
from baton_proto.settings.serve import ServeSettings
from baton_proto.settings.values import Role
from baton_proto.settings.worker import EngineSettings, WorkerSettings

__all__ = [
    "DEFAULT_PORT",
    "EVICTION_KEYS",
    "EngineSettings",
    "EvictionPolicy",
    "FrontSettings",
    "PlannerSettings",
    "PlanningSettings",
    "ProcessSettings",
    "Role",
    "RouterSettings",
    "ServeSettings",
    "WorkerSettings",
    "parse_eviction_config",
    "router_default",
]
