"""The classes of pymongo.read_preferences themselves."""

from pymongo.read_preferences import *  # noqa: F403
