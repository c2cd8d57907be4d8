"""The classes of pymongo.read_concern themselves."""

from pymongo.read_concern import *  # noqa: F403
