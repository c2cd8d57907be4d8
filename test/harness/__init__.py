"""Private PostgreSQL servers, etcd and clusters for the tests and the demo."""

from .activity import Activity
from .cluster import TWO_REGIONS, Cluster
from .database import Connection, Database
from .etcd import Etcd
from .memnode import MemoryNode, ServerOnMemoryNode
from .server import Server, ServerError
from .waiting import wait_until
from .workspace import REPOSITORY, free_port, workspace

__all__ = [
    "REPOSITORY",
    "TWO_REGIONS",
    "Activity",
    "Cluster",
    "Connection",
    "Database",
    "Etcd",
    "MemoryNode",
    "Server",
    "ServerError",
    "ServerOnMemoryNode",
    "free_port",
    "wait_until",
    "workspace",
]
