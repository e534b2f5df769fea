"""What can be told of a configuration without starting the node."""

import os
import ssl
from collections.abc import Iterator

from dicomnode.errors import Refusal
from dicomnode.node import stow, tls
from dicomnode.node.catalog import check_folder
from dicomnode.node.config import Config
from dicomnode.node.health import Health, on_certificate
from dicomnode.node.sections import WEB_PORT, Party
from dicomnode.pipelines.models import load_model, model_bytes
from dicomnode.pipelines.protocol import read_goals


def check_files(config: Config) -> None:
    if config.tls:
        tls.context(config.tls, as_server=True)
    if config.web.certificate and config.web.key:
        tls.identify(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), config.web.certificate, config.web.key, "web")
    for to in config.destinations:
        stow.authorization(to.authorization_file)
    if config.webhook:
        stow.authorization(config.webhook.authorization_file)
    for file in filter(None, (route.goals for route in config.routes)):
        read_goals(file)


def check_models_and_folder(config: Config) -> None:
    for route in config.routes:
        if route.pipeline == "synthesize":
            load_model(model_bytes(route.settings.model))
    check_folder(config.folder, config.database)
    there = next(folder for folder in (config.folder, *config.folder.parents) if os.access(folder, os.F_OK))
    if not there.is_dir() or not os.access(there, os.W_OK | os.X_OK):
        raise Refusal(
            f"{config.folder} cannot be written by this user. Give another data_dir, or run this as the node's."
        )


def described(config: Config) -> Iterator[tuple[str, str]]:
    def how(party: Party) -> str:
        return "in TLS" if config.secures(party) else "without TLS"

    titles, secure = ", ".join(sorted(config.titles)), "in" if config.tls else "without"
    yield "Listens", f"as {titles} on {config.host}:{config.port}, {secure} TLS"
    if config.tls and config.tls.plain_port:
        yield "Listens", f"on {config.host}:{config.tls.plain_port}, without TLS"
    yield "Stores", f"in {config.folder}, with its catalog in {'PostgreSQL' if config.database else 'SQLite'}"
    yield from (("Admits", f"{peer.ae_title} at {peer.address}, {how(peer)}") for peer in config.peers)
    if not config.peers:
        yield "Admits", "anyone on this machine"
    for route in config.routes:
        terms = {"called": route.called_ae_title, "calling": route.calling_ae_title} | route.tags
        matched = " and ".join(f"{name} is {value}" for name, value in terms.items() if value is not None)
        titles = ", ".join(to.ae_title for to in config.destinations_among(route.destinations))
        fate = f"for {titles}" if titles else "and keeps the result"
        fate += ", once approved" * route.approve + f", with the goals in {route.goals}" * bool(route.goals)
        yield "Runs", f"{route.pipeline}{f' if {matched}' if matched else ''}, {fate}"
    for to in config.destinations:
        yield "Sends", f"{', '.join(to.kinds).upper()} to {to.ae_title} at {to.where}{'' if to.url else f', {how(to)}'}"
    yield from (("Fetches", f"from {source.ae_title} at {source.where}, {how(source)}") for source in config.sources)
    if (web := config.web).enabled:
        port = web.port or f"{WEB_PORT} or, if that is taken, a free port"
        yield "Web page", f"on {web.host}:{port}, {'in' if web.certificate else 'without'} TLS"
    if config.webhook:
        yield "Alerts", f"to the webhook at {config.webhook.url.host}"
    if config.monitoring:
        yield "Monitoring", f"/health and /metrics on {config.monitoring.host}:{config.monitoring.port}"
    yield "Deletes", f"a finished patient after {config.retention.days:g} days" if config.retention else "nothing"
    if config.retention and config.retention.abandoned_days:
        yield (
            "Deletes",
            f"an open course or a held case after {config.retention.abandoned_days:g} days without arrivals",
        )


def remarks(config: Config) -> list[str]:
    found = []
    for number, route in enumerate(config.routes):
        if config.peers and route.calling_ae_title not in (None, *(peer.ae_title for peer in config.peers)):
            found.append(f"Route #{number + 1} is never taken: {route.calling_ae_title} is not among the peers.")
        for earlier in config.routes[:number]:
            titles = (
                (earlier.called_ae_title, route.called_ae_title),
                (earlier.calling_ae_title, route.calling_ae_title),
            )
            if (
                earlier.pipeline == route.pipeline
                and not earlier.tags
                and all(one in (None, other) for one, other in titles)
            ):
                found.append(f"Route #{number + 1} is never taken: one before it matches all that it does. Move it up.")
                break
    if config.tls:
        on_certificate(health := Health(), tls.expiry(config.tls))
        if health.failing:
            raise Refusal(health.failing[0])
        found += health.degraded
        if not tls.serves_both_sides(config.tls):
            found.append(
                "The certificate is not for both server and client authentication, so one direction will fail."
            )
        if config.tls.key.stat().st_mode & 0o004:
            found.append(f"Anyone on this machine can read {config.tls.key}. Give it mode 600.")
    elif not config.host.is_loopback:
        found.append("Patient data crosses the network unencrypted. [tls] changes that.")
    return found
