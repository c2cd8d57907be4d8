"""The classes of pymongo.operations themselves."""

from pymongo.operations import *  # noqa: F403
