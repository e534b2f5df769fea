"""The tables of the configuration. storescp_config/dicomnode.toml explains every key."""

from __future__ import annotations

import re
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    IPvAnyAddress,
    PlainValidator,
    model_validator,
)
from pydicom.datadict import keyword_dict

from dicomnode.node.config_file import nearest
from dicomnode.pipelines.settings import Extra, Pipeline, Settings

Kind = Literal["ct", "rtstruct", "reg", "rtplan", "rtdose", "seg", "sr", "pdf"]
WEB_PORT = 8112


def checked_title(title: str) -> str:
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


def _network(address: object) -> IPv4Network | IPv6Network:
    try:
        network = ip_network(str(address).strip())
    except ValueError:
        raise ValueError(
            f"{address!r} is neither an IP address nor a subnet from its first address, such as 10.1.2.0/24"
        ) from None
    if network.network_address.is_unspecified:
        raise ValueError(f"{address} names no machine in particular. Give the peer's own address, or its subnet")
    return network


AeTitle = Annotated[str, AfterValidator(checked_title)]
Port = Annotated[int, Field(ge=1, le=65535)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Tls(Section):
    certificate: Path
    key: Path
    authorities: Path
    plain_port: Port | None = None


class Monitoring(Section):
    host: IPvAnyAddress = ip_address("127.0.0.1")
    port: Port = 9112


class Web(Section):
    enabled: bool = True
    host: IPvAnyAddress = ip_address("127.0.0.1")
    port: Port | None = None
    url: HttpUrl | None = None
    certificate: Path | None = None
    key: Path | None = None
    unencrypted: bool = False

    @model_validator(mode="after")
    def _check(self) -> Web:
        if bool(self.certificate) != bool(self.key):
            raise ValueError("give both its certificate and its key")
        if self.enabled and not (self.host.is_loopback or self.certificate or self.unencrypted):
            raise ValueError(
                f"on {self.host}, tokens and patient data would cross the network unencrypted. Give a certificate and "
                "its key or, where a proxy or a container stands between, unencrypted = true"
            )
        if self.url and (self.url.path != "/" or self.url.username or self.url.query or self.url.fragment):
            raise ValueError("give the url as https://HOST or https://HOST:PORT, with nothing after it")
        return self


class Webhook(Section):
    url: HttpUrl
    authorization_file: Path | None = None


class Retention(Section):
    days: float = Field(ge=0)
    abandoned_days: float | None = Field(default=None, ge=90)


class Party(Section):
    ae_title: AeTitle
    tls: bool | None = None  # by default, wherever the node has [tls]


class Peer(Party):
    address: Annotated[IPv4Network | IPv6Network, PlainValidator(_network)]
    port: Port | None = None

    def is_at(self, address: str) -> bool:
        return ip_address(address) in self.address


class Remote(Party):
    """A system that the node calls."""

    host: Annotated[str, AfterValidator(_host)]
    port: Port

    @property
    def where(self) -> str:
        return f"{self.host}:{self.port}"


class Destination(Remote):
    host: Annotated[str, AfterValidator(_host)] = ""
    port: Port = 0
    url: HttpUrl | None = None
    authorization_file: Path | None = None
    kinds: tuple[Kind, ...] = get_args(Kind)
    extras: tuple[Extra, ...] = ()
    probability_maps: bool = True

    @property
    def where(self) -> str:
        return str(self.url).rstrip("/") if self.url else super().where

    @model_validator(mode="after")
    def _check(self) -> Destination:
        if not self.url and not (self.host and self.port):
            raise ValueError("give its host and port or, for DICOMweb, its url")
        if self.url and (self.host or self.port):
            raise ValueError("give either a host and a port, or a url")
        if self.url and (self.url.username or self.url.password or self.url.query or self.url.fragment):
            raise ValueError("give the url without a login or a query. A login goes into an authorization_file")
        if self.authorization_file and not self.url:
            raise ValueError("authorization_file is for DICOMweb, and needs a url")
        if not self.kinds:
            raise ValueError("with no kinds it would get nothing. List some, or remove it")
        if self.extras and "rtdose" not in self.kinds:
            raise ValueError("extras are doses, so add RTDOSE to its kinds")
        return self


class Route(Section):
    pipeline: Pipeline
    called_ae_title: AeTitle | None = None
    calling_ae_title: AeTitle | None = None
    tags: Annotated[dict[str, str], AfterValidator(_keywords)] = {}
    settings: Settings = Settings()
    destinations: tuple[AeTitle, ...] | None = None
    goals: Path | None = None
    approve: bool = False

    @model_validator(mode="after")
    def _check(self) -> Route:
        if self.settings.delivered is not None:
            raise ValueError("`delivered` is one patient's on one day: set it with `dicomnode release`")
        if self.goals and self.pipeline != "accumulate":
            raise ValueError("goals are judged in a course. Move them to a route for accumulate")
        return self
