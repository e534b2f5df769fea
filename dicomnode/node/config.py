"""The node's configuration. storescp_config/dicomnode.toml explains every key."""

from __future__ import annotations

import re
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, IPvAnyAddress, ValidationError, model_validator
from pydicom.datadict import keyword_dict

from dicomnode.errors import Refusal
from dicomnode.node.config_file import nearest, read_toml, tidied
from dicomnode.pipelines.settings import Extra, Pipeline, Settings


def _ae_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title.strip()):
        raise ValueError(f"{title!r} is not an AE title, which has 1 to 16 ASCII characters and no backslash")
    return title.strip()


def _host(host: str) -> str:
    if not re.fullmatch(r"[\w.-]+|[\w.%]*(:[\w.%-]*){2,}", host.strip()):
        raise ValueError(f"{host!r} is not a host's name or address. Give it alone, and the port as `port`")
    return host.strip()


def _keywords(tags: dict[str, str]) -> dict[str, str]:
    known = {keyword.lower(): keyword for keyword in keyword_dict if keyword}
    if unknown := [keyword for keyword in tags if keyword.lower() not in known]:
        raise ValueError(f"{unknown[0]} is not a DICOM keyword{nearest(unknown[0], known.values())}")
    if len({keyword.lower() for keyword in tags}) < len(tags):
        raise ValueError("a DICOM keyword is given twice. Keep one")
    return {known[keyword.lower()]: pattern for keyword, pattern in tags.items()}


def _check_path(key: str, path: str) -> None:
    """Any of these would pass as the name of a new folder."""
    if PureWindowsPath(path.lstrip("/")).drive or "\\" in path:
        raise Refusal(f"{key} is a Windows path. Give the path on the node's machine, such as /srv/dicomnode.")
    if not path.strip() or re.search(r"\$[{\w]|%\w+%", path):
        raise Refusal(f"{key} is empty or names a variable, which is not expanded. Write the path out.")


AeTitle = Annotated[str, AfterValidator(_ae_title)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Peer(Section):
    ae_title: AeTitle
    address: IPvAnyAddress


class Destination(Section):
    ae_title: AeTitle
    host: Annotated[str, AfterValidator(_host)]
    port: int = Field(ge=1, le=65535)
    extras: tuple[Extra, ...] = ()
    probability_maps: bool = True


class Route(Section):
    pipeline: Pipeline
    called_ae_title: AeTitle | None = None
    calling_ae_title: AeTitle | None = None
    tags: Annotated[dict[str, str], AfterValidator(_keywords)] = {}
    settings: Settings = Settings()
    destinations: tuple[AeTitle, ...] | None = None

    @model_validator(mode="after")
    def _check(self) -> Route:
        if self.settings.delivered is not None:
            raise ValueError("`delivered` is one patient's on one day: set it with `dicomnode release`")
        return self


class Config(Section):
    ae_title: AeTitle = "DICOMNODE"
    host: IPvAnyAddress = ip_address("127.0.0.1")
    port: int = Field(default=11112, ge=0, le=65535)
    data_dir: Path = Path("~/.local/share/dicomnode")
    quiet_seconds: float = Field(default=30, gt=0)
    reg_wait_seconds: float = Field(default=300, ge=0)
    cbct_sources: tuple[str, ...] = ()
    peers: tuple[Peer, ...] = ()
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
        return self

    @property
    def folder(self) -> Path:
        return self.data_dir.expanduser().resolve()

    def destinations_among(self, titles: Sequence[str] | None) -> list[Destination]:
        """A route's: None stands for all."""
        return [to for to in self.destinations if titles is None or to.ae_title in titles]

    def extras_for(self, titles: Sequence[str] | None) -> set[Extra]:
        return {extra for to in self.destinations_among(titles) for extra in to.extras}


def load_config(path: Path | None, send_to: list[str] | None = None, **options: Any) -> Config:
    """The file's values, then the options that are not None. `send_to` adds destinations."""
    values = _values_in(path) if path else {}
    values |= {key: value for key, value in options.items() if value is not None}
    if send_to:
        values["destinations"] = [*values.get("destinations", ()), *map(_destination, send_to)]
    try:
        config = Config(**values)
    except ValidationError as error:
        raise Refusal(f"The configuration is not valid. {_explain(error)}") from error
    for number, route in enumerate(config.routes, 1):
        # [routes.settings] belongs to the route above it, which may not be the one that was meant.
        (other,) = set(get_args(Pipeline)) - {route.pipeline}
        changed = route.settings.model_dump(exclude_defaults=True).keys() - {"seed"}
        if idle := changed & route.settings.of(other).keys():
            raise Refusal(
                f"The configuration is not valid. routes #{number}: {min(idle)} has no effect on {route.pipeline}. "
                f"Move it to a route for {other}."
            )
    return config


def _values_in(path: Path) -> dict[str, Any]:
    values = read_toml(path)
    try:
        values = tidied(values, Config)
        for settings in (route.get("settings", {}) for route in values.get("routes", ())):
            if (model := settings.get("model")) is not None:
                _check_path("model", model)
                settings["model"] = model.lower() if model.lower() in ("network", "population") else model
        if "data_dir" in values:
            _check_path("data_dir", values["data_dir"])
            values["data_dir"] = path.parent / Path(values["data_dir"]).expanduser()
    except Refusal as refusal:
        raise Refusal(f"The configuration is not valid. {refusal}") from refusal
    except RuntimeError as error:
        raise Refusal("The configuration's data_dir starts in the home of an unknown user. Write it out.") from error
    return values


def _explain(error: ValidationError) -> str:
    """Tables are counted from 1, as people count them."""
    return " ".join(
        ".".join(f"#{part + 1}" if isinstance(part, int) else part for part in fault["loc"]).replace(".#", " #")
        + f"{': ' * bool(fault['loc'])}{fault['msg'].removeprefix('Value error, ')}."
        for fault in error.errors()[:5]
    )


def _destination(address: str) -> dict[str, str]:
    found = re.fullmatch(r"(?P<ae_title>.+)@\[?(?P<host>.+?)\]?:(?P<port>\d+)", address)
    if found is None:
        raise Refusal(f"'{address}' is not a destination. Write it as AET@HOST:PORT, such as PACS@127.0.0.1:4242.")
    return found.groupdict()
