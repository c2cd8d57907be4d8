"""What MongoClient's arguments mean: where the server is, and the options that calls inherit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import psycopg
from bson.codec_options import CodecOptions
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from pymongo import ReadPreference, WriteConcern
from pymongo.common import validate
from pymongo.errors import ConfigurationError
from pymongo.read_concern import ReadConcern
from pymongo.read_preferences import _ServerMode, make_read_preference, read_pref_mode_from_name

from ._connection import Settings

Host = str | Sequence[str] | tuple[str, int] | None
ReadMode = _ServerMode

LIBPQ_KEYWORDS = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}

# PyMongo's names for libpq's keywords.
RENAMED = {"username": "user", "appname": "application_name", "tlscafile": "sslrootcert"}

# In any case, a client keeps to the server that it names, and repeats only what cannot have happened.
ALWAYS_MET = {"directconnection", "retrywrites"}

CODEC_OPTIONS = {
    "document_class": "document_class",
    "tz_aware": "tz_aware",
    "tzinfo": "tzinfo",
    "type_registry": "type_registry",
    "uuidrepresentation": "uuid_representation",
    "unicode_decode_error_handler": "unicode_decode_error_handler",
    "datetime_conversion": "datetime_conversion",
}
WRITE_OPTIONS = {"w": "w", "wtimeoutms": "wtimeout", "journal": "j", "fsync": "fsync"}


@dataclasses.dataclass(frozen=True)
class Options:
    """What a database inherits from its client, and a collection from its database."""

    codec: "CodecOptions[Any]"
    read_preference: ReadMode
    write_concern: WriteConcern
    read_concern: ReadConcern
    settings: Settings = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        for given, kind in [
            (self.codec, CodecOptions),
            (self.read_preference, ReadMode),
            (self.write_concern, WriteConcern),
            (self.read_concern, ReadConcern),
        ]:
            if not isinstance(given, kind):
                raise TypeError(f"{given!r} is not an instance of {kind.__name__}")
        if self.read_concern.level not in (None, "local", "available", "majority", "linearizable", "snapshot"):
            raise ConfigurationError(f"there is no read concern {self.read_concern.level!r}")
        object.__setattr__(self, "settings", read_settings(self.read_preference) | write_settings(self.write_concern))

    def override(
        self,
        codec: "CodecOptions[Any] | None",
        read_preference: ReadMode | None,
        write_concern: WriteConcern | None,
        read_concern: ReadConcern | None,
    ) -> "Options":
        if codec is None and read_preference is None and write_concern is None and read_concern is None:
            return self
        return Options(
            codec or self.codec,
            read_preference or self.read_preference,
            write_concern or self.write_concern,
            read_concern or self.read_concern,
        )


class HasOptions:
    _options: Options

    @property
    def codec_options(self) -> "CodecOptions[Any]":
        return self._options.codec

    @property
    def read_preference(self) -> ReadMode:
        return self._options.read_preference

    @property
    def write_concern(self) -> WriteConcern:
        return self._options.write_concern

    @property
    def read_concern(self) -> ReadConcern:
        return self._options.read_concern


def read_settings(preference: ReadMode) -> Settings:
    if preference.mongos_mode == "secondary" or any(preference.tag_sets):
        raise ConfigurationError("tippy cannot confine reads to copies or to tagged nodes; use ReadPreference.NEAREST")
    if preference.mongos_mode in ("primary", "primaryPreferred"):
        return {}
    bound = {"tippy.max_staleness": f"{preference.max_staleness:d}s"} if preference.max_staleness > 0 else {}
    return {"tippy.read": "nearest"} | bound


def write_settings(concern: WriteConcern) -> Settings:
    document = concern.document
    if document.get("w", 1) not in (1, "majority"):
        raise ConfigurationError(
            f"tippy does not support w={document['w']!r}; leave it out, since the policy tolerate sets how many copies"
            " a write waits for"
        )
    return {"tippy.commit_timeout": f"{document['wtimeout']:d}ms"} if document.get("wtimeout") else {}


class Configuration:
    def __init__(self, host: Host, port: int | None, arguments: Mapping[str, Any]) -> None:
        self.default_database: str | None = None
        self._given: dict[str, Any] = {}
        libpq = self._locate(host, port)
        for name, value in arguments.items():
            self._given[name.lower()] = value
        for name in self._given.keys() & (LIBPQ_KEYWORDS | RENAMED.keys()):
            if (value := self._given.pop(name)) is not None:
                libpq[RENAMED.get(name, name)] = value
        for name in ("tls", "ssl"):
            if (secure := self._take(name)) is not None:
                libpq.setdefault("sslmode", "verify-full" if secure else "disable")
        if seconds := self._take("connecttimeoutms"):
            libpq["connect_timeout"] = max(round(seconds), 1)
        self.conninfo = make_conninfo("", **libpq)

        # To PyMongo, a size of 0 or None is no limit.
        self.pool_size: int = (self._take("maxpoolsize") or 10_000) if "maxpoolsize" in self._given else 50
        self.queue_seconds: float = self._take("waitqueuetimeoutms", 120)
        self.selection_seconds: float = self._take("serverselectiontimeoutms", 30)
        self.silence_seconds: float | None = self._take("sockettimeoutms") or None
        self.call_seconds: float | None = self._take("timeoutms") or None
        self.retry_reads: bool = self._take("retryreads", True)
        for name in ALWAYS_MET:
            self._take(name)
        self.options = Options(
            CodecOptions(**self._take_all(CODEC_OPTIONS)),
            self._take_read_preference(),
            WriteConcern(**self._take_all(WRITE_OPTIONS)),
            ReadConcern(self._take("readconcernlevel")),
        )
        if self._given:
            raise ConfigurationError(f"tippy does not support the option {min(self._given)}; leave it out")

    def _take(self, name: str, default: Any = None) -> Any:
        """An option as PyMongo reads it, which turns most times into seconds."""
        value = self._given.pop(name, None)
        return default if value is None else validate(name, value)[1]

    def _take_all(self, names: Mapping[str, str]) -> dict[str, Any]:
        return {keyword: value for name, keyword in names.items() if (value := self._take(name)) is not None}

    def _take_read_preference(self) -> ReadMode:
        if mode := self._take("readpreference"):
            return make_read_preference(read_pref_mode_from_name(mode), None, self._take("maxstalenessseconds", -1))
        preference: ReadMode = self._take("read_preference", ReadPreference.PRIMARY)
        return preference

    def _locate(self, host: Any, port: int | None) -> dict[str, Any]:
        """libpq's keywords for any of the ways to name a server."""
        if isinstance(host, tuple | list) and len(host) == 2 and isinstance(host[1], int):
            host, port = host
        if not isinstance(port, int | None):
            raise TypeError(f"port must be an instance of int, not {type(port)}")
        if not isinstance(host, str | None):
            host = ",".join(host)
        default = {} if port is None else {"port": port}
        if not host:
            return default
        if host.startswith("mongodb://"):
            return self._read_uri(host, port)
        if host.startswith("mongodb+srv://"):
            raise ConfigurationError("tippy does not support mongodb+srv://; name the PostgreSQL server")
        if "=" not in host and "://" not in host:
            return addresses(host, port)
        try:
            return default | conninfo_to_dict(host)
        except psycopg.ProgrammingError as error:
            raise ConfigurationError(str(error).strip()) from None

    def _read_uri(self, uri: str, port: int | None) -> dict[str, Any]:
        parts = urlsplit(uri)
        self.default_database = unquote(parts.path[1:]) or None
        self._given = {name.lower(): value for name, value in parse_qsl(parts.query)}
        login = {"user": parts.username, "password": parts.password}
        hosts = addresses(unquote(parts.netloc.rpartition("@")[2]), port)
        return hosts | {keyword: unquote(value) for keyword, value in login.items() if value}


def addresses(text: str, default_port: int | None) -> dict[str, Any]:
    """libpq's keywords for "host[:port],...", where a host may be a socket's directory or an IPv6 address."""
    hosts, ports = [], []
    for address in text.split(","):
        host, colon, port = address.strip().rpartition(":")
        if not colon or (":" in host and not host.endswith("]")):
            host, port = address.strip(), str(default_port or "")
        if port and not port.isdigit():
            raise ConfigurationError(f"the port in {address!r} is not a number")
        hosts.append(host.strip("[]"))
        ports.append(port)
    return {"host": ",".join(hosts)} | ({"port": ",".join(ports)} if any(ports) else {})
