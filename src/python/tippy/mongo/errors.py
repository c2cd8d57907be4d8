"""The classes of pymongo.errors themselves."""

from pymongo.errors import *  # noqa: F403
