"""The node's configuration. storescp_config/dicomnode.toml explains every key."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, IPvAnyAddress, ValidationError, model_validator
from pydicom.datadict import tag_for_keyword

from dicomnode.errors import Refusal
from dicomnode.pipelines.settings import Extra, Pipeline, Settings, explain


def _ae_title(title: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title.strip()):
        raise ValueError(f"{title!r} is not an AE title, which has 1 to 16 ASCII characters and no backslash")
    return title.strip()


AeTitle = Annotated[str, AfterValidator(_ae_title)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Peer(Section):
    ae_title: AeTitle
    address: IPvAnyAddress


class Destination(Section):
    ae_title: AeTitle
    host: str = Field(min_length=1)
    port: int = Field(ge=1, le=65535)
    extras: tuple[Extra, ...] = ()
    probability_maps: bool = True


class Route(Section):
    pipeline: Pipeline
    called_ae_title: AeTitle | None = None
    calling_ae_title: AeTitle | None = None
    tags: dict[str, str] = {}
    settings: Settings = Settings()
    destinations: tuple[AeTitle, ...] | None = None

    @model_validator(mode="after")
    def _check(self) -> Route:
        if unknown := [keyword for keyword in self.tags if tag_for_keyword(keyword) is None]:
            raise ValueError(f"{unknown[0]} is not a DICOM keyword")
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
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
        if path and isinstance(values.get("data_dir"), str):
            values["data_dir"] = path.parent / Path(values["data_dir"]).expanduser()
        values |= {key: value for key, value in options.items() if value is not None}
        if send_to:
            values["destinations"] = [*values.get("destinations", ()), *map(_destination, send_to)]
        return Config(**values)
    except ValidationError as error:
        raise Refusal(f"The configuration is not valid. {explain(error)}") from error
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise Refusal(f"{path} cannot be read as TOML in UTF-8: {error}") from error


def _destination(address: str) -> dict[str, str]:
    found = re.fullmatch(r"(?P<ae_title>.+)@\[?(?P<host>.+?)\]?:(?P<port>\d+)", address)
    if found is None:
        raise Refusal(f"'{address}' is not a destination. Write it as AET@HOST:PORT, such as PACS@127.0.0.1:4242.")
    return found.groupdict()
