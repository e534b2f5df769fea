"""The node's configuration. storescp_config/dicomnode.toml explains every key."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, IPvAnyAddress, ValidationError, model_validator
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from dicomnode.dicom import limits
from dicomnode.errors import Refusal
from dicomnode.node.config_file import read_toml, tidied
from dicomnode.node.sections import (
    AeTitle,
    Destination,
    Monitoring,
    Party,
    Peer,
    Remote,
    Retention,
    Route,
    Section,
    Tls,
    Web,
    Webhook,
)
from dicomnode.pipelines.settings import Extra, Pipeline

PATHS = {"data_dir", "certificate", "key", "authorities", "authorization_file", "goals"}


def _database(url: str) -> str:
    """The message must not quote it, for the sake of its password."""
    with suppress(ArgumentError, ValueError):
        if (parsed := make_url(url.strip())).get_backend_name() in ("postgresql", "postgres") and parsed.database:
            return parsed.set(drivername="postgresql+psycopg").render_as_string(hide_password=False)
    raise ValueError("write it as postgresql://USER@HOST/DATABASE, or leave it out for SQLite")


def _check_path(key: str, path: str) -> None:
    """Any of these would pass as the name of a new folder."""
    if PureWindowsPath(path.lstrip("/")).drive or "\\" in path:
        raise Refusal(f"{key} is a Windows path. Give the path on the node's machine, such as /srv/dicomnode.")
    if not path.strip() or re.search(r"\$[{\w]|%\w+%", path):
        raise Refusal(f"{key} is empty or names a variable, which is not expanded. Write the path out.")


class Config(Section):
    ae_title: AeTitle = "DICOMNODE"
    host: IPvAnyAddress = ip_address("127.0.0.1")
    port: int = Field(default=11112, ge=0, le=65535)
    data_dir: Path = Path("~/.local/share/dicomnode")
    database: Annotated[str, AfterValidator(_database)] | None = Field(default=None, repr=False)
    compute: bool = True
    quiet_seconds: float = Field(default=30, gt=0)
    reg_wait_seconds: float = Field(default=300, ge=0)
    cbct_sources: tuple[str, ...] = ()
    max_associations: int = Field(default=32, ge=1, le=128)
    idle_seconds: float = Field(default=120, ge=1, le=86_400)
    max_object_mb: int = Field(default=limits.OBJECT.most >> 20, ge=1, le=limits.OBJECT.most >> 20)
    min_free_gb: float = Field(default=2, ge=0)
    job_timeout_hours: float = Field(default=12, gt=0)
    worker_timeout_seconds: float = Field(default=30, ge=3)
    log_format: Literal["text", "json"] = "text"
    tls: Tls | None = None
    web: Web = Web()
    webhook: Webhook | None = None
    monitoring: Monitoring | None = None
    retention: Retention | None = None
    peers: tuple[Peer, ...] = ()
    sources: tuple[Remote, ...] = ()
    destinations: tuple[Destination, ...] = ()
    routes: tuple[Route, ...] = (Route(pipeline="synthesize"), Route(pipeline="accumulate"))

    @model_validator(mode="after")
    def _check(self) -> Config:
        if not self.host.is_loopback and not self.peers:
            raise ValueError(f"to listen on {self.host}, list the systems that may connect as [[peers]]")
        titles = [destination.ae_title for destination in self.destinations]
        if len(set(titles)) < len(titles):
            raise ValueError("two destinations have one AE title")
        if unknown := {title for route in self.routes for title in route.destinations or ()} - set(titles):
            raise ValueError(f"a route sends to {min(unknown)}, which is not among the [[destinations]]")
        if self.peers and (unheard := {s.ae_title for s in self.sources} - {peer.ae_title for peer in self.peers}):
            raise ValueError(f"the source {min(unheard)} sends what is fetched, so list it among the [[peers]] too")
        if not self.compute and not self.database:
            raise ValueError("with compute = false, workers must compute, and they need a PostgreSQL `database`")
        ports = [self.port, self.tls and self.tls.plain_port, self.monitoring and self.monitoring.port, self.web.port]
        if len(used := [port for port in ports if port]) > len(set(used)):
            raise ValueError("port, tls.plain_port, web.port and monitoring.port must differ")
        self._check_tls()
        return self

    def _check_tls(self) -> None:
        for to in self.destinations:
            if to.url and to.url.scheme == "http" and (to.tls or self.secures(to)):
                raise ValueError(f"the url of {to.ae_title} is not encrypted. Use https, or give it tls = false")
        for party in (*self.peers, *self.sources, *(to for to in self.destinations if not to.url)):
            if party.tls and not self.tls:
                raise ValueError(f"{party.ae_title} has tls = true, which needs the node's certificate in [tls]")
        plain = [peer.ae_title for peer in self.peers if peer.tls is False]
        if self.tls and plain and not self.tls.plain_port:
            raise ValueError(f"the peer {plain[0]} has tls = false, so it needs a plain_port in [tls]")

    def secures(self, party: Party) -> bool:
        return self.tls is not None and party.tls is not False

    @property
    def titles(self) -> set[str]:
        """Those that the node answers to."""
        return {self.ae_title, *(route.called_ae_title for route in self.routes if route.called_ae_title)}

    @property
    def folder(self) -> Path:
        return self.data_dir.expanduser().resolve()

    def destinations_among(self, titles: Sequence[str] | None) -> list[Destination]:
        """A route's: None stands for all."""
        return [to for to in self.destinations if titles is None or to.ae_title in titles]

    def extras_for(self, titles: Sequence[str] | None) -> set[Extra]:
        return {extra for to in self.destinations_among(titles) for extra in to.extras}


def load_config(
    path: Path | None, send_to: list[str] | None = None, web_port: int | None = None, **options: Any
) -> Config:
    """The file's values, then the options that are not None. `send_to` adds destinations."""
    values = _values_in(path) if path else {}
    values |= {key: value for key, value in options.items() if value is not None}
    if web_port is not None:
        values["web"] = values.get("web", {}) | {"port": web_port}
    if send_to:
        values["destinations"] = [*values.get("destinations", ()), *map(parse_address, send_to)]
    try:
        config = Config(**values)
    except ValidationError as error:
        raise Refusal(f"The configuration is not valid. {explain(error)}") from error
    for number, route in enumerate(config.routes, 1):
        # [routes.settings] belongs to the route above it, which may not be the one that was meant.
        (other,) = set(get_args(Pipeline)) - {route.pipeline}
        changed = route.settings.model_dump(exclude_defaults=True).keys() - route.settings.of(route.pipeline).keys()
        if idle := changed & route.settings.of(other).keys():
            raise Refusal(
                f"The configuration is not valid. routes #{number}: {min(idle)} has no effect on {route.pipeline}. "
                f"Move it to a route for {other}."
            )
    return config


def remote_named(config: Config, name: str) -> Destination:
    """AET@HOST:PORT, or the AE title of a destination, a source or the node itself."""
    try:
        if "@" in name and name not in (to.ae_title for to in (*config.destinations, *config.sources)):
            return Destination(**parse_address(name))
    except ValidationError as error:
        raise Refusal(f"'{name}' is not a destination. {explain(error)}") from error
    host = str(config.host) if not config.host.is_unspecified else "127.0.0.1" if config.host.version == 4 else "::1"
    own = [Destination(ae_title=title, host=host, port=config.port) for title in config.titles if config.port]
    known = [*config.destinations, *(Destination(**source.model_dump()) for source in config.sources), *own]
    if found := [to for to in known if to.ae_title == name]:
        return found[0]
    titles = ", ".join(sorted({to.ae_title for to in known}))
    raise Refusal(f"The configuration has no '{name}', only {titles}. Write any other as AET@HOST:PORT.")


def _values_in(path: Path) -> dict[str, Any]:
    values = read_toml(path)
    try:
        values = tidied(values, Config)
        for settings in (route.get("settings", {}) for route in values.get("routes", ())):
            if (model := settings.get("model")) is not None:
                _check_path("model", model)
                settings["model"] = model.lower() if model.lower() in ("network", "population") else model
        tables = (values.get(name, {}) for name in ("tls", "web", "webhook"))
        for table in (values, *tables, *values.get("destinations", ()), *values.get("routes", ())):
            for key in table.keys() & PATHS:
                _check_path(key, table[key])
                table[key] = path.parent / Path(table[key]).expanduser()
    except Refusal as refusal:
        raise Refusal(f"The configuration is not valid. {refusal}") from refusal
    except RuntimeError as error:
        raise Refusal("A path in the configuration starts in the home of an unknown user. Write it out.") from error
    return values


def explain(error: ValidationError) -> str:
    """Tables are counted from 1, as people count them."""
    return " ".join(
        ".".join(f"#{part + 1}" if isinstance(part, int) else part for part in fault["loc"]).replace(".#", " #")
        + f"{': ' * bool(fault['loc'])}{fault['msg'].removeprefix('Value error, ')}."
        for fault in error.errors()[:5]
    )


def parse_address(address: str) -> dict[str, Any]:
    found = re.fullmatch(r"(?P<ae_title>.+)@\[?(?P<host>.+?)\]?:(?P<port>\d+)", address)
    if found is None:
        raise Refusal(f"'{address}' is not a destination. Write it as AET@HOST:PORT, such as PACS@127.0.0.1:4242.")
    return found.groupdict()
