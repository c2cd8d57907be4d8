"""The classes of pymongo.results themselves."""

from pymongo.results import *  # noqa: F403
